//! Real servers and the real binary, for the tests and the benchmarks. Everything listens on loopback only, and ends
//! with the process that started it.

#![allow(dead_code, unused_imports, reason = "each test or benchmark binary uses a part of this")]

mod database;
mod process;
mod proxy;
mod redis;
mod site;
mod web;

use std::time::{Duration, Instant};

pub use self::redis::{Cluster, Redis};
pub use database::{Database, Kind, Server, Session};
pub use process::{Process, free_port, output_of, server_command};
pub use proxy::{Flow, Proxy};
pub use site::{Daemon, Outcome, Shop, Site, product};
pub use web::{Response, Service, request};

pub fn sleep(seconds: f64) {
    std::thread::sleep(Duration::from_secs_f64(seconds.max(0.0)));
}

/// Waits until `holds`, and returns how many seconds that took. The limit is far above any promise: speed is for the
/// benchmarks.
#[track_caller]
pub fn eventually(what: &str, holds: impl FnMut() -> bool) -> f64 {
    within(30.0, what, holds)
}

#[track_caller]
pub fn within(seconds: f64, what: &str, mut holds: impl FnMut() -> bool) -> f64 {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed().as_secs_f64() < seconds, "not within {seconds}s: {what}");
        sleep((started.elapsed().as_secs_f64() / 20.0).clamp(0.001, 0.05));
    }
    started.elapsed().as_secs_f64()
}

#[track_caller]
pub fn throughout(seconds: f64, what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while started.elapsed().as_secs_f64() < seconds {
        assert!(holds(), "no longer after {:.1?}: {what}", started.elapsed());
        sleep(0.02);
    }
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(text.contains(part), "{part:?} is not in:\n{text}"));
}

pub fn repository(path: &str) -> std::path::PathBuf {
    std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// Unix seconds.
pub fn now() -> f64 {
    jiff::Timestamp::now().as_microsecond() as f64 / 1e6
}

/// The most that `events`, each a time and an amount, add up to in any second.
pub fn busiest_second(events: &[(f64, u64)]) -> u64 {
    let mut events = events.to_vec();
    events.sort_by(|a, b| a.0.total_cmp(&b.0));
    let from = |first: usize| {
        events[first..].iter().take_while(|(at, _)| *at < events[first].0 + 1.0).map(|(_, amount)| amount).sum()
    };
    (0..events.len()).map(from).max().unwrap_or(0)
}
