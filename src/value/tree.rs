//! Parsed JSON in which numbers keep their spelling, so that none is rounded.

use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

const MAX_DEPTH: u8 = 100;

#[derive(Debug)]
pub enum Node<'a> {
    Object(Vec<(String, Node<'a>)>),
    Array(Vec<Node<'a>>),
    /// As written, quotes included.
    Scalar(&'a str),
}

impl<'a> Node<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        Self::build(serde_json::from_slice::<&RawValue>(bytes).ok()?.get(), MAX_DEPTH)
    }

    fn build(text: &'a str, depth: u8) -> Option<Self> {
        let child = |text| Self::build(text, depth.checked_sub(1)?);
        match text.as_bytes()[0] {
            b'{' => Self::fields(text)?
                .into_iter()
                .map(|(name, text)| Some((name, child(text)?)))
                .collect::<Option<_>>()
                .map(Self::Object),
            b'[' => serde_json::from_str::<Vec<&RawValue>>(text)
                .ok()?
                .into_iter()
                .map(|item| child(item.get()))
                .collect::<Option<_>>()
                .map(Self::Array),
            _ => Some(Self::Scalar(text)),
        }
    }

    /// An object's fields in order, each value as written.
    pub fn fields(text: &'a str) -> Option<Vec<(String, &'a str)>> {
        serde_json::from_str::<Fields>(text).ok().map(|fields| fields.0)
    }

    pub fn field(&self, wanted: &str) -> Option<&Self> {
        let Self::Object(fields) = self else { return None };
        fields.iter().find(|(name, _)| name == wanted).map(|(_, value)| value)
    }

    pub fn string(&self) -> Option<String> {
        let Self::Scalar(text) = self else { return None };
        serde_json::from_str(text).ok()
    }

    pub fn type_name(&self) -> &'static str {
        match self {
            Self::Object(_) => "object",
            Self::Array(_) => "array",
            Self::Scalar(text) => match text.as_bytes()[0] {
                b'"' => "string",
                b'n' => "null",
                b't' | b'f' => "boolean",
                _ => "number",
            },
        }
    }
}

struct Fields<'a>(Vec<(String, &'a str)>);

impl<'de> Deserialize<'de> for Fields<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Fields(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Fields<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((name, value)) = map.next_entry::<String, &RawValue>()? {
            self.0.push((name, value.get()));
        }
        Ok(self)
    }
}
