//! The shape of a schedule file. The comments here are the JSON Schema's descriptions.

use std::collections::BTreeMap;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::value::{ColumnType, Decimals, Format, Naming};

/// Says what a key holds (`cache`), and which keys to keep and when (`keep`).
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ScheduleFile {
    #[serde(default)]
    pub cache: BTreeMap<String, CacheTable>,
    #[serde(default)]
    pub keep: BTreeMap<String, KeepTable>,
}

/// One family of keys, and how to build their values.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CacheTable {
    /// A [source] of keepwarm.toml.
    pub source: String,
    /// The key, with result columns as placeholders: "product:{id}".
    pub key: String,
    /// SQL that gives the rows of a batch: "SELECT ... WHERE id IN (:ids)". It may use `:now`.
    pub query: Option<String>,
    /// HTTP: appended to the source's URL, with the key's placeholders.
    pub path: Option<String>,
    /// How long a value lives, such as "10m".
    pub ttl: String,
    /// What the application stores for "no such row"; false deletes the key instead.
    pub null_marker: Option<Marker>,
    /// How long a marker lives. Default: "60s".
    pub null_ttl: Option<String>,
    /// Each TTL is `ttl` plus up to this share of it. Default: 0.1.
    pub jitter: Option<f64>,
    /// How long confirmed values are kept while they cannot be re-read. Default: "1h".
    pub max_stale: Option<String>,
    /// The delay of the extra read after a change, and the most lag that a replica may have. Default: "3s".
    pub settle: Option<String>,
    pub format: Option<Format>,
    pub preset: Option<Preset>,
    /// spring-json: the Java class of a row.
    pub class: Option<String>,
    /// spring-json: classes of nested values by path, such as "attrs.size" or "tags[]".
    #[serde(default)]
    pub classes: BTreeMap<String, String>,
    /// Result columns to leave out of the value.
    #[serde(default)]
    pub omit: Vec<String>,
    /// Columns to read as another type than the database reports.
    #[serde(default)]
    pub types: BTreeMap<String, ColumnType>,
    pub naming: Option<Naming>,
    /// Leave out fields that are null.
    #[serde(default)]
    pub omit_nulls: bool,
    /// "rfc3339" (the default), "epoch-ms", or a strftime pattern such as "%Y-%m-%d %H:%M:%S".
    pub timestamps: Option<String>,
    /// The zone in which timestamps are written. Default: the source's, else UTC.
    pub timezone: Option<String>,
    pub decimals: Option<Decimals>,
    pub logical_expiry: Option<LogicalExpiry>,
    /// A column that changes whenever the row does. Refreshes then read only ids and versions.
    pub version: Option<String>,
    /// With `version`: how often whole rows are read all the same. Default: "1h".
    pub full_read: Option<String>,
    /// SQL that gives the id and the time of change of the rows changed since `:since`.
    pub changes: Option<String>,
    /// The application's rebuild mutex, such as "lock:{key}".
    pub lock: Option<String>,
    /// Also keep `key#1` to `key#N`.
    pub copies: Option<u8>,
    /// A Pub/Sub channel on which changed keys are announced.
    pub publish: Option<String>,
    pub bloom: Option<BloomTable>,
    /// The most markers that sampled or read-through traffic may hold in Redis. Default: 10000.
    pub max_sampled_markers: Option<u32>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected text in quotes, { hex = \"...\" } or false")]
pub enum Marker {
    Text(String),
    Bytes { hex: String },
    Off(bool),
}

/// The conventions of a caching library.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Preset {
    SpringJson,
    GoZero,
}

/// Wraps each value as {"data": ..., "expireTime": ...}.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected true, or a table of data, expire and physical_ttl")]
pub enum LogicalExpiry {
    On(bool),
    Table(EnvelopeTable),
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct EnvelopeTable {
    /// The field that holds the value. Default: "data".
    pub data: Option<String>,
    /// The field that holds the expiry, in epoch milliseconds. Default: "expireTime".
    pub expire: Option<String>,
    /// The key's real TTL, or false for none. Default: twice `ttl`.
    pub physical_ttl: Option<TextOrOff>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum TextOrOff {
    Text(String),
    Off(bool),
}

/// A filter of the ids that exist, with which read-through turns away scans.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct BloomTable {
    /// SQL that gives every id.
    pub query: String,
    /// How often the filter is rebuilt. Default: "10m".
    pub every: Option<String>,
}

/// Which keys of a cache to keep, and when. With no list of its own, `keepwarm feed` supplies one.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct KeepTable {
    /// A [cache] of any schedule file.
    pub cache: String,
    /// A text, CSV, TSV, JSON or xlsx file of ids or keys, hottest first.
    pub whitelist: Option<PathBuf>,
    /// The column that holds the ids, or one column for each placeholder.
    pub column: Option<OneOrMany<String>>,
    /// The worksheet of an xlsx file. Default: the first.
    pub sheet: Option<String>,
    /// The text encoding of a file without a byte-order mark, such as "gbk". Default: "utf-8".
    pub encoding: Option<String>,
    /// Ids or keys, hottest first. An id with several parts is an array.
    pub ids: Option<Vec<OneOrMany<IdPart>>>,
    /// SQL that gives the ids, hottest first.
    pub ids_query: Option<String>,
    /// How often `ids_query` runs. Default: "60s".
    pub every: Option<String>,
    /// An empty list is meant, and replaces the last one.
    #[serde(default)]
    pub allow_empty: bool,
    pub hot: Option<HotTable>,
    /// The IANA zone of `from`, `until`, `cron` and `refresh_at`.
    pub timezone: Option<String>,
    /// When the window opens, such as "2027-11-11 00:00".
    #[schemars(with = "Option<String>")]
    pub from: Option<TimeText>,
    /// When the window closes.
    #[schemars(with = "Option<String>")]
    pub until: Option<TimeText>,
    /// When a recurring window opens, as in crontab, with an optional leading field of seconds.
    pub cron: Option<String>,
    /// How long a recurring window stays open.
    pub duration: Option<String>,
    /// Warming starts this long before the window opens. Default: "0s".
    pub lead: Option<String>,
    /// Re-read the keys at least this often.
    pub refresh: Option<String>,
    /// Times or cron expressions at which the keys are re-read, hottest first.
    #[schemars(with = "Option<OneOrMany<String>>")]
    pub refresh_at: Option<OneOrMany<TimeText>>,
    /// TTLs outlast the window, so the keys outlive even a dead daemon.
    #[serde(default)]
    pub hold: bool,
    /// The share of ids without a row above which `ready` says no. Default: 0.05.
    pub max_missing: Option<f64>,
}

/// Keeps the hottest keys in the access stats.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HotTable {
    /// How many keys.
    pub top: u32,
    /// The least accesses per second that a key needs.
    pub min_rate: Option<f64>,
    /// The time after which an access counts half. Default: "5m".
    pub half_life: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected text in quotes, a whole number for an id, or an array of them")]
pub enum OneOrMany<T> {
    Many(Vec<T>),
    One(T),
}

impl<T> OneOrMany<T> {
    pub fn into_vec(self) -> Vec<T> {
        match self {
            Self::One(one) => vec![one],
            Self::Many(many) => many,
        }
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum IdPart {
    Signed(i64),
    Unsigned(u64),
    Text(String),
}

impl IdPart {
    pub fn into_text(self) -> String {
        match self {
            Self::Signed(number) => number.to_string(),
            Self::Unsigned(number) => number.to_string(),
            Self::Text(text) => text,
        }
    }
}

/// A time in quotes, or written as TOML's own date-time.
#[derive(Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct TimeText(pub String);

impl TryFrom<toml::Value> for TimeText {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        match value {
            toml::Value::String(text) => Ok(Self(text)),
            toml::Value::Datetime(time) => Ok(Self(time.to_string())),
            _ => Err("expected a time such as \"2027-11-11 00:00\""),
        }
    }
}
