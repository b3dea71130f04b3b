//! Ids, and the templates that turn them into keys and back.

use std::cmp::Ordering;

use compact_str::CompactString;
use serde::{Deserialize, Serialize};

use crate::problem::quote;

/// The values of a template's placeholders, joined by [`SEPARATOR`]. Empty for a key without placeholders.
pub type Id = CompactString;

/// A control character, so no valid part contains it.
pub const SEPARATOR: char = '\u{1f}';
pub const MAX_ID_BYTES: usize = 512;

pub fn parts(id: &str) -> impl Iterator<Item = &str> {
    id.split(SEPARATOR)
}

/// An id as a person would write it.
pub fn show(id: &str) -> String {
    id.replace(SEPARATOR, ",")
}

/// The order in which an index holds ids, near enough: numbers by value, text by bytes.
pub fn index_order(a: &str, b: &str) -> Ordering {
    let digits = |id: &str| id.bytes().take_while(u8::is_ascii_digit).count();
    digits(a).cmp(&digits(b)).then_with(|| a.cmp(b))
}

/// What the source's column can hold, which decides the spellings that are ids.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum IdKind {
    Integer,
    Uuid,
    Text,
    /// Text that goes into a URL.
    UrlText,
}

impl IdKind {
    /// Integers have one spelling only. A database would read `007` or `12abc` as another key's row.
    pub fn check(self, part: &str) -> Result<(), &'static str> {
        match self {
            _ if part.is_empty() => Err("is empty"),
            Self::Integer => match part.strip_prefix('-').unwrap_or(part).as_bytes() {
                digits if digits.is_empty() || !digits.iter().all(u8::is_ascii_digit) => {
                    Err("is not a whole number, but the id column holds integers")
                }
                [b'0', ..] if part != "0" => Err("has a leading zero, but the id column holds integers"),
                digits if digits.len() > 38 => Err("has more than 38 digits"),
                _ => Ok(()),
            },
            Self::Uuid => {
                let shaped = part.split('-').map(str::len).eq([8, 4, 4, 4, 12]) || part.len() == 32;
                let hex = part.bytes().filter(u8::is_ascii_hexdigit).count() == 32;
                if shaped && hex { Ok(()) } else { Err("is not a UUID") }
            }
            _ if part.chars().any(char::is_control) => Err("contains a control character"),
            Self::UrlText if matches!(part, "." | "..") => Err("would change the URL's path"),
            Self::Text | Self::UrlText => Ok(()),
        }
    }
}

/// Text with `{name}` placeholders. `{{` and `}}` are literal braces.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Template {
    text: String,
    prefix: String,
    /// Each placeholder, as an index into `names`, and the literal text after it.
    steps: Vec<(usize, String)>,
    names: Vec<String>,
}

impl Template {
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut template = Self { text: text.to_owned(), prefix: String::new(), steps: Vec::new(), names: Vec::new() };
        let mut rest = text;
        while let Some(next) = rest.chars().next() {
            let doubled = rest.starts_with("{{") || rest.starts_with("}}");
            if doubled || !matches!(next, '{' | '}') {
                template.steps.last_mut().map_or(&mut template.prefix, |step| &mut step.1).push(next);
                rest = &rest[if doubled { 2 } else { next.len_utf8() }..];
                continue;
            }
            let Some((name, after)) = rest.strip_prefix('{').and_then(|inside| inside.split_once('}')) else {
                return Err(format!("{} has an unmatched brace", quote(text)));
            };
            if name.is_empty() || !name.chars().all(|c| c.is_alphanumeric() || c == '_') {
                return Err(format!("{{{name}}} does not name a column"));
            }
            if template.steps.last().is_some_and(|step| step.1.is_empty()) {
                return Err(format!("nothing separates {{{name}}} from the placeholder before it"));
            }
            let index = template.names.iter().position(|known| known == name).unwrap_or(template.names.len());
            if index == template.names.len() {
                template.names.push(name.to_owned());
            }
            template.steps.push((index, String::new()));
            rest = after;
        }
        Ok(template)
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// The literal text before the first placeholder.
    pub fn prefix(&self) -> &str {
        &self.prefix
    }

    /// The template as a pattern for `SCAN MATCH`. Templates with equal patterns name the same keys.
    pub fn glob(&self) -> String {
        let escape = |text: &str| -> String {
            text.chars().flat_map(|c| "\\*?[]".contains(c).then_some('\\').into_iter().chain([c])).collect()
        };
        self.steps.iter().fold(escape(&self.prefix), |glob, (_, literal)| glob + "*" + &escape(literal))
    }

    /// Of two templates that match a key, the one with more literal text means it.
    pub fn specificity(&self) -> usize {
        self.prefix.len() + self.steps.iter().map(|step| step.1.len()).sum::<usize>()
    }

    /// Appends the template to `out`, with `write` supplying each placeholder by its index in [`Self::names`].
    pub fn expand(&self, out: &mut String, mut write: impl FnMut(&mut String, usize)) {
        out.push_str(&self.prefix);
        for (index, literal) in &self.steps {
            write(out, *index);
            // Copying or comparing empty text goes through a dangling pointer, which some processors take slowly.
            if !literal.is_empty() {
                out.push_str(literal);
            }
        }
    }

    pub fn render_into(&self, id: &str, out: &mut String) {
        let whole = self.names.len() == 1;
        self.expand(out, |out, index| out.push_str(if whole { id } else { parts(id).nth(index).unwrap_or_default() }));
    }

    pub fn render(&self, id: &str) -> String {
        let mut key = String::new();
        self.render_into(id, &mut key);
        key
    }

    /// The id that renders to `key`, if there is one.
    pub fn id_of(&self, key: &str) -> Option<Id> {
        let mut rest = key.strip_prefix(self.prefix.as_str())?;
        let (mut id, mut seen) = (Id::default(), 0);
        for (step, (index, literal)) in self.steps.iter().enumerate() {
            let part;
            (part, rest) = if step + 1 == self.steps.len() {
                (if literal.is_empty() { rest } else { rest.strip_suffix(literal.as_str())? }, "")
            } else {
                rest.split_once(literal.as_str())?
            };
            if part.is_empty() || part.contains(SEPARATOR) {
                return None;
            } else if *index == seen {
                id.extend((seen > 0).then_some(SEPARATOR));
                id.push_str(part);
                seen += 1;
            } else if parts(&id).nth(*index) != Some(part) {
                return None;
            }
        }
        rest.is_empty().then_some(id)
    }
}

/// A cache's key template together with the kinds of its placeholders: all that decides what is a valid id.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct KeySpace {
    pub template: Template,
    pub kinds: Vec<IdKind>,
}

impl KeySpace {
    /// For use before the source has been asked.
    pub fn untyped(template: &Template) -> Self {
        Self { template: template.clone(), kinds: vec![IdKind::Text; template.names().len()] }
    }

    pub fn check(&self, id: &str) -> Result<(), &'static str> {
        match self.kinds[..] {
            _ if id.len() > MAX_ID_BYTES => Err("is longer than the limit of 512 bytes"),
            [] => Ok(()),
            [kind] => kind.check(id),
            _ if parts(id).count() != self.kinds.len() => Err("does not have one value for each placeholder"),
            _ => {
                self.kinds.iter().zip(parts(id)).try_for_each(|(kind, part)| kind.check(part))?;
                let unique = self.template.id_of(&self.template.render(id)).is_some_and(|back| back == id);
                if unique { Ok(()) } else { Err("contains the key's separator, so its key would be ambiguous") }
            }
        }
    }

    /// The id of `key`, if it is a well-formed key of this space.
    pub fn id_of(&self, key: &str) -> Option<Id> {
        self.template.id_of(key).filter(|id| self.check(id).is_ok())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn braces_and_repeats() {
        let template = Template::parse("cart:{{{shop}}}:{sku}:{shop}").unwrap();
        assert_eq!(template.render("7\u{1f}a}b"), "cart:{7}:a}b:7");
        assert_eq!(template.id_of("cart:{7}:x:7").unwrap(), "7\u{1f}x");
        assert_eq!(template.id_of("cart:{7}:x:8"), None);
        assert_eq!(Template::parse("home:top10").unwrap().id_of("home:top10").unwrap(), "");
        for bad in ["a:{id", "a:id}", "a:{}", "a:{x}{y}", "a:{x y}"] {
            assert!(Template::parse(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn integers_have_one_spelling() {
        for good in ["0", "-5", "18446744073709551615"] {
            assert_eq!(IdKind::Integer.check(good), Ok(()));
        }
        for bad in ["007", "-0", "+1", "12abc", "1.0", " 1", "-", ""] {
            assert!(IdKind::Integer.check(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn valid_ids_never_share_a_key() {
        let space = KeySpace::untyped(&Template::parse("k:{a}:{b}:x").unwrap());
        let mut rng = fastrand::Rng::with_seed(1);
        let mut part = || -> String {
            (0..rng.usize(0..4)).filter_map(|_| rng.choice("a:x{é".chars().collect::<Vec<_>>())).collect()
        };
        let mut owners = std::collections::HashMap::new();
        for _ in 0..20_000 {
            let id = format!("{}{SEPARATOR}{}", part(), part());
            if space.check(&id).is_ok() {
                assert_eq!(owners.entry(space.template.render(&id)).or_insert_with(|| id.clone()), &id);
            }
        }
        assert!(owners.len() > 1000);
    }
}
