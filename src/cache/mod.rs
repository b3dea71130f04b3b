//! Every Redis command and script, on every topology.
//!
//! [`topology`] knows which node serves a key and [`exchange`] gets commands there. The other files are the things
//! that keepwarm asks of Redis.

mod commit;
mod exchange;
mod expiry;
mod info;
mod lease;
mod node;
mod observe;
mod sampling;
mod script;
mod topology;
mod tracking;

pub use commit::{Applied, Fence, Op};
pub use expiry::{Expiry, PROVISIONAL_TTL};
pub use info::{Info, Scan};
pub use lease::Claim;
pub use observe::{Content, Observation};
pub use topology::Redis;
pub use tracking::Notice;

use crate::key::{Id, Template};

/// The Redis type of a cache's keys.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    String,
    Hash,
    List,
    Set,
    Zset,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::String => "string",
            Self::Hash => "hash",
            Self::List => "list",
            Self::Set => "set",
            Self::Zset => "zset",
        }
    }
}

#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct CacheError {
    pub message: String,
    /// The server answered, and said no. Asking again will not help.
    pub refused: bool,
}

impl CacheError {
    fn new(message: impl std::fmt::Display) -> Self {
        Self { message: crate::problem::redact(&message.to_string()), refused: false }
    }
}

impl From<redis::RedisError> for CacheError {
    fn from(error: redis::RedisError) -> Self {
        let message = match error.code() {
            Some("MOVED" | "CROSSSLOT") => {
                "this is a node of a Redis Cluster: set cluster, not url, under [redis]".into()
            }
            Some("READONLY") => "this Redis is a read-only replica: point [redis] at the master".into(),
            Some("NOAUTH") => "it needs a password: write redis://:PASSWORD@host, or set password under [redis]".into(),
            code if code == Some("WRONGPASS") || error.kind() == redis::ErrorKind::AuthenticationFailed => {
                "it refuses this user and password".into()
            }
            Some(code) => format!("{code} {}", error.detail().unwrap_or_default().trim_end_matches('.')),
            None => error.to_string(),
        };
        Self {
            refused: matches!(error.code(), Some("ERR" | "NOPERM" | "NOPROTO" | "OOM" | "WRONGTYPE")),
            ..Self::new(message)
        }
    }
}

/// The reply's own text could hold a cached value.
impl From<redis::ParsingError> for CacheError {
    fn from(_: redis::ParsingError) -> Self {
        Self::new("Redis gave a reply of an unexpected form")
    }
}

/// A batch's keys, in one allocation.
#[derive(Default)]
pub struct Keys {
    text: String,
    ends: Vec<usize>,
}

impl Keys {
    pub fn render<'a>(template: &Template, ids: impl IntoIterator<Item = &'a Id>) -> Self {
        let mut keys = Self::default();
        for id in ids {
            template.render_into(id, &mut keys.text);
            keys.ends.push(keys.text.len());
        }
        keys
    }

    pub fn get(&self, index: usize) -> &str {
        &self.text[index.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[index]]
    }

    pub fn all(&self) -> Vec<&str> {
        (0..self.ends.len()).map(|index| self.get(index)).collect()
    }
}
