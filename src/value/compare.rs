//! How data in Redis differs from what would be written.

use serde::{Deserialize, Serialize};

use super::{Encoder, Family, Format, Node, elements};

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
