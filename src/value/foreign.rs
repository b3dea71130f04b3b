//! Whether data in Redis is this cache's at all.

use std::fmt;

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
