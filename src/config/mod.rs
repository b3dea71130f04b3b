//! Files to one validated, typed plan.
//!
//! `keepwarm.toml` becomes [`Settings`]; the schedule files become a [`Plan`]. The `*_file` modules hold the files'
//! shapes, from which the JSON Schema is generated, and the others check their meaning.

mod cache;
mod document;
mod environment;
mod plan;
mod rule;
mod schedule_file;
mod secret;
mod settings;
mod settings_file;
mod stats;
mod version;

pub use cache::{Cache, Fetch, IdQuery};
pub use document::{Document, Place};
pub use plan::{Plan, schedule_paths};
pub use rule::{Hot, ListSource, Rule};
pub use schedule_file::ScheduleFile;
pub use settings::{Http, RedisTarget, Settings, SourceSettings};
pub use settings_file::{LogFormat, MissingResponse, SettingsFile};
pub use stats::{Stats, StatsInput};
pub use version::FileVersion;
