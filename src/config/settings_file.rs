//! The shape of `keepwarm.toml`. The comments here are the JSON Schema's descriptions.

use std::collections::BTreeMap;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;

/// Says where things are: Redis, the sources, the schedules and the state.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SettingsFile {
    /// Instances with the same name and Redis elect one leader. Default: "default".
    pub name: Option<String>,
    /// The folder of schedule files. Default: "schedules".
    pub schedules: Option<PathBuf>,
    /// The folder for the state database and the control socket. Default: "state".
    pub state_dir: Option<PathBuf>,
    #[serde(default)]
    pub log_format: LogFormat,
    #[serde(default)]
    pub redis: RedisTable,
    #[serde(default)]
    pub source: BTreeMap<String, SourceTable>,
    pub http: Option<HttpTable>,
    #[serde(default)]
    pub stats: BTreeMap<String, StatsTable>,
}

/// How log lines are written.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

/// The application's Redis. Give one of `url`, `url_file`, `cluster` and `sentinel`.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RedisTable {
    /// redis://, rediss:// or unix://, with optional user, password and database number.
    pub url: Option<String>,
    /// A file that holds the URL.
    pub url_file: Option<PathBuf>,
    /// URLs of some nodes of a Redis Cluster.
    pub cluster: Option<Vec<String>>,
    pub sentinel: Option<SentinelTable>,
    /// The ACL user on the data nodes.
    pub username: Option<String>,
    /// The password on the data nodes.
    pub password: Option<String>,
    /// A file that holds the password.
    pub password_file: Option<PathBuf>,
    /// PEM certificates to trust in place of the system's.
    pub ca_file: Option<PathBuf>,
}

/// Finds the master through Redis Sentinel.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SentinelTable {
    /// URLs of the sentinels.
    pub urls: Vec<String>,
    /// The name under which they monitor the master.
    pub master: String,
    /// The database number on the master. Default: 0.
    pub db: Option<u16>,
}

/// A database or HTTP service that values come from.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SourceTable {
    /// mysql://, postgres://, sqlite: or http(s)://.
    pub url: Option<String>,
    /// A file that holds the URL.
    pub url_file: Option<PathBuf>,
    /// Ids read per second. Default: 2000, or 50 for HTTP.
    pub rate: Option<u32>,
    /// Queries at once. Default: 4.
    pub workers: Option<u32>,
    /// The most ids in one query. Default: a quarter of `rate`, up to 2000.
    pub batch: Option<u32>,
    /// How long a batch query may run. Default: "5s".
    pub timeout: Option<String>,
    /// How long a list query may run. Default: "60s".
    pub list_timeout: Option<String>,
    /// The connection's zone, and that of columns with none. Required by `:now` and `:since`.
    pub timezone: Option<String>,
    /// A query that gives a replica's lag in seconds.
    pub lag_query: Option<String>,
    /// HTTP: headers for every request.
    #[serde(default)]
    pub headers: BTreeMap<String, String>,
    /// HTTP: headers whose values are read from files.
    #[serde(default)]
    pub header_files: BTreeMap<String, PathBuf>,
    pub missing: Option<MissingResponse>,
}

/// HTTP: the response that means "no such row". Every part that is given must match.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct MissingResponse {
    pub status: u16,
    /// A header that must be present: "Name", or "Name: value".
    pub header: Option<String>,
    /// Text that the body must contain.
    pub body: Option<String>,
}

/// Serves metrics, the status page, stats intake and read-through.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HttpTable {
    /// An address and port, such as "127.0.0.1:9410".
    pub listen: String,
    /// The bearer token. Required off loopback.
    pub token: Option<String>,
    /// A file that holds the token.
    pub token_file: Option<PathBuf>,
}

/// A stream of sampled accesses. Give one of `file`, `http`, `sorted_set`, `query`, `monitor` and `hotkeys`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct StatsTable {
    /// A file to follow, with lines of `key` or `key,count`.
    pub file: Option<PathBuf>,
    /// A regular expression that picks the key from each line: its first group, or see `key`.
    pub pattern: Option<String>,
    /// Builds the key from the pattern's named groups, such as "product:{id}".
    pub key: Option<String>,
    /// This table describes `POST /v1/stats`.
    #[serde(default)]
    pub http: bool,
    /// A Redis sorted set in which applications increment keys' scores.
    pub sorted_set: Option<String>,
    /// A query that gives keys, and optionally their counts over the last `every`.
    pub query: Option<String>,
    /// The source that `query` runs on.
    pub source: Option<String>,
    /// Sample Redis's own traffic in short MONITOR bursts.
    #[serde(default)]
    pub monitor: bool,
    /// The length of a MONITOR or HOTKEYS burst: at most 250ms, and a tenth of `every`. Default: "50ms".
    pub burst: Option<String>,
    /// Ask Redis 8.6 or later for its hot keys.
    #[serde(default)]
    pub hotkeys: bool,
    /// How often to poll. Default: "1s", or "60s" for `query`.
    pub every: Option<String>,
    /// The share of accesses that the input sees. Default: 1.
    pub sample_rate: Option<f64>,
}
