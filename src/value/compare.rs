//! Whether data in Redis is this cache's at all, and how it differs from what would be written.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::encoder::{Encoder, Field, Layout};
use super::json::ARRAY_LIST;
use super::{Format, Node, elements};
use crate::problem::quote;

/// The kind of serialization that some bytes look like.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Family {
    Jdk,
    JetCache,
    Gzip,
    JsonObject,
    JsonArray,
    Text,
    Binary,
}

impl Family {
    pub fn of(bytes: &[u8]) -> Self {
        let is_json = || serde_json::from_slice::<serde::de::IgnoredAny>(bytes).is_ok();
        match bytes.trim_ascii_start() {
            [0xac, 0xed, 0, 5, ..] => Self::Jdk,
            [0x4a, 0x95, 0x3a, 0x80..=0x8f, ..] => Self::JetCache,
            [0x1f, 0x8b, 8, ..] => Self::Gzip,
            [b'{', ..] if is_json() => Self::JsonObject,
            [b'[', ..] if is_json() => Self::JsonArray,
            _ if str::from_utf8(bytes).is_ok() => Self::Text,
            _ => Self::Binary,
        }
    }

    /// Formats that announce themselves, so that no ordinary value is mistaken for one.
    fn is_serialized(self) -> bool {
        matches!(self, Self::Jdk | Self::JetCache | Self::Gzip)
    }
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Jdk => "a JDK-serialized object",
            Self::JetCache => "a JetCache value",
            Self::Gzip => "gzip data",
            Self::JsonObject => "a JSON object",
            Self::JsonArray => "a JSON array",
            Self::Text => "plain text",
            Self::Binary => "binary data",
        })
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Difference {
    /// The field's path, or empty for the whole value.
    pub field: String,
    /// `missing` from what would be written, `extra` in it, `other type` or `other value`.
    pub kind: String,
    pub redis: Option<String>,
    pub source: Option<String>,
}

impl Encoder<'_> {
    /// Why `held` is not this cache's to replace, if it is not. `ours` is any data of this cache, where some is known.
    /// The reason names formats, classes and fields, never a value.
    pub fn foreign(&self, held: &[u8], ours: Option<&[u8]>) -> Option<String> {
        let not = |expected: &dyn fmt::Display| Some(format!("it is {}, not {expected}", Family::of(held)));
        match (self.style.format, &self.layout) {
            // An envelope with null data is how some applications mark a missing row.
            _ if self.style.envelope.is_some() && held == b"null" => None,
            (Format::Json, Layout::Object(fields)) => match Node::parse(held) {
                Some(object @ Node::Object(_)) => self.foreign_object(&object, fields),
                _ => not(&Family::JsonObject),
            },
            (Format::JsonArray, Layout::Object(fields)) => match (Node::parse(held), &self.style.spring) {
                (Some(Node::Array(items)), None) => items.iter().find_map(|item| self.foreign_object(item, fields)),
                (Some(Node::Array(wrapper)), Some(_)) => match &wrapper[..] {
                    [Node::Scalar(_), Node::Array(items)] => {
                        items.iter().find_map(|item| self.foreign_object(item, fields))
                    }
                    _ => not(&format_args!("a typed {ARRAY_LIST}")),
                },
                _ => not(&Family::JsonArray),
            },
            (_, Layout::Object(fields)) => elements::unpack(held)
                .find_map(|element| self.foreign_object(&Node::parse(element).unwrap_or(Node::Scalar("null")), fields)),
            (_, Layout::HashFields(fields)) => elements::pairs(held).find_map(|(name, value)| {
                let name = String::from_utf8_lossy(name);
                fields
                    .iter()
                    .find(|field| field.name == name)
                    .map_or(Some(unknown_field(&name)), |field| foreign_plain(value, field, None))
            }),
            (Format::Raw, Layout::Plain(fields)) => foreign_plain(held, &fields[0], ours),
            (_, Layout::Plain(fields)) => {
                elements::unpack(held).zip(fields).find_map(|(element, field)| foreign_plain(element, field, None))
            }
        }
    }

    fn foreign_object(&self, object: &Node, fields: &[Field]) -> Option<String> {
        let Node::Object(found) = object else { return Some("it has an element that is not a JSON object".into()) };
        let class = self.style.spring.as_ref().map(|spring| spring.class.clone());
        let known = |name: &str| name == "@class" || fields.iter().any(|field| field.name == name);
        other_class(object, class)
            .or_else(|| found.iter().find(|(name, _)| !known(name)).map(|(name, _)| unknown_field(name)))
    }

    /// Empty when the application would read the same from both: the order of fields, spacing and the spelling of
    /// numbers and escapes do not count.
    pub fn differences(&self, held: &[u8], ours: &[u8]) -> Vec<Difference> {
        let mut found = Vec::new();
        match self.style.format {
            _ if held == ours => {}
            Format::Json | Format::JsonArray => texts(&mut found, "", held, ours),
            Format::Raw if matches!(Family::of(ours), Family::JsonObject | Family::JsonArray) => {
                texts(&mut found, "", held, ours)
            }
            Format::Raw => found.push(difference("", "other value", Some(preview(held)), Some(preview(ours)))),
            Format::Hash | Format::Zset => {
                entries(&mut found, elements::pairs(held).collect(), elements::pairs(ours).collect())
            }
            Format::Set => {
                let members = |packed| elements::unpack(packed).map(|member| (member, &b""[..])).collect();
                entries(&mut found, members(held), members(ours));
            }
            Format::List => {
                let (held, ours): (Vec<_>, Vec<_>) =
                    (elements::unpack(held).collect(), elements::unpack(ours).collect());
                for index in 0..held.len().max(ours.len()) {
                    plain(&mut found, &format!("[{index}]"), held.get(index).copied(), ours.get(index).copied());
                }
            }
        }
        found
    }
}

fn unknown_field(name: &str) -> String {
    format!("it has a field {} that the cache does not produce", quote(name))
}

fn other_class(object: &Node, ours: Option<String>) -> Option<String> {
    let name = |class: Option<String>| class.map_or("no class".into(), |class| format!("class {}", quote(&class)));
    let held = object.field("@class").and_then(Node::string);
    (held != ours).then(|| format!("it has {}, and the cache writes {}", name(held), name(ours)))
}

fn foreign_plain(held: &[u8], field: &Field, ours: Option<&[u8]>) -> Option<String> {
    let family = Family::of(held);
    match ours.map(|ours| (ours, Family::of(ours))) {
        Some((ours, Family::JsonObject)) if family == Family::JsonObject => {
            other_class(&Node::parse(held)?, Node::parse(ours)?.field("@class").and_then(Node::string))
        }
        Some((_, own)) if own != family && (own.is_serialized() || family.is_serialized()) => {
            Some(format!("it is {family}, not {own}"))
        }
        None if family.is_serialized() && !field.is_binary => Some(format!("it is {family}, not {}", Family::Text)),
        _ => None,
    }
}

fn difference(field: &str, kind: &str, redis: Option<String>, source: Option<String>) -> Difference {
    Difference { field: field.trim_start_matches('.').into(), kind: kind.into(), redis, source }
}

/// The start of a value, safe to print.
pub fn preview(bytes: &[u8]) -> String {
    const SHOWN: usize = 200;
    let (text, cut) = match str::from_utf8(bytes) {
        Ok(text) if !text.contains(char::is_control) => {
            (text.chars().take(SHOWN).collect(), text.chars().nth(SHOWN).is_some())
        }
        _ => (bytes[..bytes.len().min(SHOWN / 4)].escape_ascii().to_string(), bytes.len() > SHOWN / 4),
    };
    if cut { format!("{text}… ({} bytes)", bytes.len()) } else { text }
}

fn entries(
    found: &mut Vec<Difference>,
    held: std::collections::BTreeMap<&[u8], &[u8]>,
    ours: std::collections::BTreeMap<&[u8], &[u8]>,
) {
    for name in held.keys().chain(ours.keys().filter(|name| !held.contains_key(*name))) {
        plain(found, &preview(name), held.get(name).copied(), ours.get(name).copied());
    }
}

fn plain(found: &mut Vec<Difference>, path: &str, held: Option<&[u8]>, ours: Option<&[u8]>) {
    let kind = match (held, ours) {
        _ if held == ours => return,
        (Some(held @ [b'{', ..]), Some(ours @ [b'{', ..])) => return texts(found, path, held, ours),
        (Some(_), Some(_)) => "other value",
        (Some(_), None) => "missing",
        (None, _) => "extra",
    };
    found.push(difference(path, kind, held.map(preview), ours.map(preview)));
}

fn texts(found: &mut Vec<Difference>, path: &str, held: &[u8], ours: &[u8]) {
    match Node::parse(held).zip(Node::parse(ours)) {
        Some((held, ours)) => nodes(found, path, Some(&held), Some(&ours)),
        None => found.push(difference(path, "other type", Some(preview(held)), Some(preview(ours)))),
    }
}

fn nodes(found: &mut Vec<Difference>, path: &str, held: Option<&Node>, ours: Option<&Node>) {
    let kind = match (held, ours) {
        (Some(Node::Object(held)), Some(Node::Object(ours))) => {
            fn by_name<'n, 'a>(fields: &'n [(String, Node<'a>)]) -> hashbrown::HashMap<&'n str, &'n Node<'a>> {
                fields.iter().map(|(name, value)| (name.as_str(), value)).collect()
            }
            let (in_held, in_ours) = (by_name(held), by_name(ours));
            for (name, _) in held.iter().chain(ours.iter().filter(|(name, _)| !in_held.contains_key(name.as_str()))) {
                nodes(
                    found,
                    &format!("{path}.{name}"),
                    in_held.get(name.as_str()).copied(),
                    in_ours.get(name.as_str()).copied(),
                );
            }
            return;
        }
        (Some(Node::Array(held)), Some(Node::Array(ours))) => {
            return (0..held.len().max(ours.len()))
                .for_each(|index| nodes(found, &format!("{path}[{index}]"), held.get(index), ours.get(index)));
        }
        (Some(held), Some(ours)) if same_scalar(held, ours) => return,
        (Some(held), Some(ours))
            if held.type_name() == ours.type_name() || [held, ours].iter().any(|node| node.type_name() == "null") =>
        {
            "other value"
        }
        (Some(_), Some(_)) => "other type",
        (Some(_), None) => "missing",
        (None, _) => "extra",
    };
    let show = |node: &Node| {
        if let Node::Scalar(text) = node { preview(text.as_bytes()) } else { format!("an {}", node.type_name()) }
    };
    found.push(difference(path, kind, held.map(show), ours.map(show)));
}

fn same_scalar(held: &Node, ours: &Node) -> bool {
    let (Node::Scalar(a), Node::Scalar(b)) = (held, ours) else { return false };
    match (held.type_name(), ours.type_name()) {
        _ if a == b => true,
        ("string", "string") => held.string().is_some_and(|text| Some(text) == ours.string()),
        ("number", "number") => exact_number(a).is_some_and(|number| Some(number) == exact_number(b)),
        _ => false,
    }
}

/// A JSON number as its sign, its significant digits and their power of ten.
fn exact_number(text: &str) -> Option<(bool, String, i64)> {
    let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let digits = format!("{}{fraction}", whole.trim_start_matches('-'));
    let significant = digits.trim_end_matches('0');
    let power =
        i64::from(exponent.parse::<i32>().ok()?) - fraction.len() as i64 + (digits.len() - significant.len()) as i64;
    Some(if significant.is_empty() {
        (false, String::new(), 0)
    } else {
        (whole.starts_with('-'), significant.trim_start_matches('0').into(), power)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kinds(held: &str, ours: &str) -> Vec<String> {
        let mut found = Vec::new();
        texts(&mut found, "", held.as_bytes(), ours.as_bytes());
        found.iter().map(|difference| format!("{} {}", difference.field, difference.kind)).collect()
    }

    #[test]
    fn spelling_is_no_difference() {
        let held = r#"{ "b": [1.50, 1E2, -0.0, 0.05], "a": "\u00e9" }"#;
        assert_eq!(kinds(held, r#"{"a":"é","b":[1.5,100,0,5e-2]}"#), [""; 0]);
    }

    #[test]
    fn the_last_digit_of_a_long_number_is_one() {
        assert_eq!(
            kinds("[18446744073709551615, 0.10000000000000000001]", "[18446744073709551614, 0.1]"),
            ["[0] other value", "[1] other value"]
        );
    }

    #[test]
    fn differences_are_named_by_field() {
        let found = kinds(r#"{"a":1,"b":"2","c":{"d":[3]},"e":null}"#, r#"{"b":2,"c":{"d":[4]},"e":1,"f":5}"#);
        assert_eq!(found, ["a missing", "b other type", "c.d[0] other value", "e other value", "f extra"]);
    }
}
