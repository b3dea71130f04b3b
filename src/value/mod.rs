//! Rows to the bytes that the application expects, and what to make of the bytes that Redis holds.
//!
//! Between the two stands a value's *data*: its bytes without the logical-expiry envelope or, for a collection, its
//! [`elements`] in a fixed order. Equal values have equal data.

mod compare;
pub mod elements;
mod encoder;
mod envelope;
mod foreign;
mod json;
mod tree;

use std::borrow::Cow;
use std::collections::BTreeMap;

use jiff::tz::TimeZone;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::cache::Kind;
use crate::time::Millis;
pub use compare::{Difference, preview};
pub use encoder::Encoder;
pub use envelope::Envelope;
pub use foreign::Family;
pub use tree::Node;

pub const MAX_VALUE_BYTES: usize = 16 << 20;

/// Spring's `NullValue`, serialized by a JDK. Spring stores it even when values are JSON.
pub const SPRING_NULL: &[u8] =
    b"\xac\xed\0\x05sr\0\x2borg.springframework.cache.support.NullValue\0\0\0\0\0\0\0\x01\x02\0\0xp";

/// What a key holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Format {
    /// The key's one row as a JSON object.
    Json,
    /// The key's rows as a JSON array.
    #[serde(alias = "json_array", alias = "array")]
    JsonArray,
    /// The column `value`, as it is.
    Raw,
    /// A Redis hash: the columns of one row, or the columns `field` and `value` of several.
    Hash,
    /// A Redis list of the column `value`, or of rows as JSON.
    List,
    /// A Redis set of the column `value`, or of rows as JSON.
    Set,
    /// A Redis sorted set of the columns `member` and `score`.
    Zset,
}

impl Format {
    pub fn kind(self) -> Kind {
        match self {
            Self::Json | Self::JsonArray | Self::Raw => Kind::String,
            Self::Hash => Kind::Hash,
            Self::List => Kind::List,
            Self::Set => Kind::Set,
            Self::Zset => Kind::Zset,
        }
    }
}

/// How column names become field names. Default: "as-is", or "camelCase" with spring-json.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Naming {
    #[serde(rename = "as-is")]
    AsIs,
    #[serde(rename = "camelCase")]
    Camel,
    #[serde(rename = "PascalCase")]
    Pascal,
}

/// How decimals are written. Both keep every digit.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Decimals {
    #[default]
    Number,
    String,
}

/// A type that the database cannot report for a column.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ColumnType {
    /// Text that holds JSON, to be nested.
    Json,
    /// A number that is false when it is zero.
    Boolean,
    /// Any value as a JSON string, such as a long id that JavaScript will read.
    String,
}

pub enum Timestamps {
    Rfc3339,
    EpochMillis,
    Pattern(String),
}

/// Jackson's default typing, as Spring's `GenericJackson2JsonRedisSerializer` uses it.
pub struct Spring {
    pub class: String,
    pub classes: BTreeMap<String, String>,
}

pub struct Style {
    pub format: Format,
    /// None deletes the key of a missing row.
    pub marker: Option<Vec<u8>>,
    pub naming: Naming,
    pub spring: Option<Spring>,
    pub envelope: Option<Envelope>,
    pub omit: Vec<String>,
    pub types: BTreeMap<String, ColumnType>,
    pub omit_nulls: bool,
    pub timestamps: Timestamps,
    /// The zone that timestamps are written in.
    pub zone: TimeZone,
    /// The zone of columns that have none.
    pub source_zone: Option<TimeZone>,
    pub decimals: Decimals,
}

/// A value found in Redis, of the cache's Redis type.
pub struct Held<'a> {
    pub data: Cow<'a, [u8]>,
    pub is_marker: bool,
    /// The envelope's expiry, in epoch milliseconds.
    pub logical: Option<Millis>,
}

impl Style {
    /// The data of a null marker. A collection gets one marking element, since a string there would fail the
    /// application's read with WRONGTYPE.
    pub fn marker_data(&self) -> Option<Cow<'_, [u8]>> {
        let marker = self.marker.as_deref()?;
        Some(match self.format.kind() {
            Kind::String => marker.into(),
            Kind::List | Kind::Set => elements::pack([marker]).into(),
            Kind::Hash => elements::pack([marker, b""]).into(),
            Kind::Zset => elements::pack([marker, b"0"]).into(),
        })
    }

    /// The error says why the value is foreign.
    pub fn open<'a>(&self, stored: &'a [u8]) -> Result<Held<'a>, String> {
        let data = elements::canonical(self.format.kind(), stored.into());
        let is_marker = self.marker_data().is_some_and(|marker| marker == data);
        match &self.envelope {
            Some(envelope) if !is_marker => {
                envelope.open(stored).map(|(data, at)| Held { data: data.into(), is_marker, logical: Some(at) })
            }
            _ => Ok(Held { data, is_marker, logical: None }),
        }
    }

    /// The bytes to store for a row's data that should be renewed by `expires`, in epoch milliseconds.
    pub fn seal<'a>(&self, data: &'a [u8], expires: Millis) -> Cow<'a, [u8]> {
        self.envelope.as_ref().map_or(data.into(), |envelope| envelope.seal(data, expires).into())
    }
}

/// Recognises data that was confirmed before.
pub fn digest(data: &[u8]) -> std::num::NonZeroU64 {
    std::num::NonZeroU64::MIN | xxhash_rust::xxh3::xxh3_64(data)
}
