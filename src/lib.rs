//! keepwarm keeps an application's hot Redis keys present and correct.
//!
//! ```text
//! config, calendar, whitelist, stats ──> scheduler ──> refresh: source ─> value ─> cache
//!                                            ^──────── outcomes ────────────────────┘
//! ```
//!
//! | Module | Its one job |
//! |---|---|
//! | [`config`] | Files to one validated, typed plan |
//! | [`whitelist`] | A file, query or feed to ids |
//! | [`stats`] | Sampled accesses to hot ids, in bounded memory |
//! | [`calendar`] | When each rule is active |
//! | [`scheduler`] | What is due and in which order, with no I/O and no clock |
//! | [`refresh`] | The queue, the workers, the budget and the observe, load, commit pass |
//! | [`source`] | Ids to rows |
//! | [`value`] | Rows to the bytes that the application expects |
//! | [`cache`] | Every Redis command and script, on every topology |
//! | [`state`] | What outlives the process |
//! | [`engine`] | A plan at run time, shared by the daemon and one-shot commands |
//! | [`ops`] | The commands that need an engine |
//! | [`daemon`] | Wiring, reload, signals and systemd |
//! | [`api`], [`cli`] | Thin fronts over the same operations |
//!
//! The library exists for the binary, its tests and its benchmarks. It is not a stable API.

pub mod api;
pub mod cache;
pub mod calendar;
pub mod cli;
pub mod config;
pub mod daemon;
pub mod engine;
pub mod key;
pub mod ops;
pub mod problem;
pub mod refresh;
pub mod scheduler;
pub mod source;
pub mod state;
pub mod stats;
pub mod time;
pub mod value;
pub mod whitelist;
