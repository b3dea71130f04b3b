//! `keepwarm status`. The metrics, the status page, the log and systemd's summary all come from the same snapshot.

mod report;

use jiff::Timestamp;
use serde::Serialize;

use super::text::{count, number};
use super::{Answer, health};
use crate::cache::Info;
use crate::calendar::{Phase, Window};
use crate::config::ListSource;
use crate::engine::{Dip, Engine, Role, Sample, Severity, Supply, Trouble};
use crate::key::Id;
use crate::refresh::{Counter, Failure, Hold, Keeper};
use crate::scheduler::{Census, Counts};
use crate::source::Lag;
use crate::time::{self, Millis};

#[derive(Serialize)]
pub struct Status {
    pub healthy: bool,
    pub summary: String,
    pub version: &'static str,
    pub name: String,
    /// `leader`, `standby` or `starting`.
    pub role: &'static str,
    pub leader: Option<String>,
    pub uptime_seconds: Millis,
    pub is_stalled: bool,
    pub troubles: Vec<Trouble>,
    pub rules: Vec<RuleStatus>,
    pub caches: Vec<CacheStatus>,
    pub sources: Vec<SourceStatus>,
    pub redis: Option<Info>,
    pub tracking: bool,
    pub hit_ratio: Option<f64>,
    /// The share of the keys that is kept, while Redis is too full for all.
    pub kept_share: Option<f64>,
    pub dips: Vec<Dip>,
    pub reloads: u64,
    pub failed_reloads: u64,
}

#[derive(Serialize)]
pub struct RuleStatus {
    pub name: String,
    pub cache: String,
    pub phase: Phase,
    pub paused: bool,
    pub window: Option<Window>,
    /// None for a hot rule, or one that has no list.
    pub listed: Option<usize>,
    pub awaits_list: bool,
    #[serde(skip)]
    pub is_fed: bool,
    #[serde(flatten)]
    pub counts: Counts,
}

#[derive(Serialize)]
pub struct CacheStatus {
    pub name: String,
    pub source: String,
    #[serde(flatten)]
    pub counts: Counts,
    pub held: Option<Hold>,
    pub failure: Option<String>,
    pub foreign_example: Option<String>,
    pub failed_example: Option<String>,
    pub lapses: u64,
    pub recent_lapses: u64,
    /// Deleted, evicted or flushed.
    pub losses: u64,
    pub writes: std::collections::BTreeMap<&'static str, u64>,
    pub steady_rate: f64,
    pub expiries: Vec<u64>,
    pub expiry_step_ms: Millis,
    pub is_stalled: bool,
}

#[derive(Serialize)]
pub struct SourceStatus {
    pub name: String,
    pub rate: usize,
    pub workers: usize,
    pub current_rate: f64,
    /// What keeping the listed keys takes.
    pub needed_rate: f64,
    pub ids_read: u64,
    pub queries: u64,
    pub errors: u64,
    pub paused: bool,
    pub breaker_open: bool,
    pub slowed: bool,
    pub lag_seconds: Option<f64>,
    pub unknown_lag: Option<String>,
    pub is_stalled: bool,
}

impl Status {
    /// Large caches are counted again only if their last count is older than `most_age`.
    pub fn of(engine: &Engine, most_age: Millis) -> Self {
        let (world, pauses, now) = (engine.world(), engine.pauses(), Timestamp::now());
        let (mut caches, mut rules) = (Vec::new(), Vec::new());
        for name in world.plan.caches.keys() {
            let keeper = world.keepers.get(name);
            let census = keeper.map(|keeper| engine.census(keeper, most_age)).unwrap_or_default();
            for rule in world.plan.rules_of(name) {
                let (phase, listed) =
                    (rule.calendar.phase(now), world.lists.get(&rule.name).map(|list| list.ids.len()));
                let needs_list = match rule.list {
                    ListSource::Fed => phase != Phase::Ended,
                    // Only the leader runs it again, and only then.
                    ListSource::Query(_) => phase.is_active() && engine.is_leader() && keeper.is_some(),
                    _ => false,
                };
                rules.push(RuleStatus {
                    name: rule.name.clone(),
                    cache: name.clone(),
                    phase,
                    paused: pauses.rules.contains(&rule.name),
                    window: rule.calendar.window(now),
                    listed,
                    awaits_list: listed.is_none() && needs_list,
                    is_fed: rule.list == ListSource::Fed,
                    counts: census.rules.get(&rule.name).copied().unwrap_or_default(),
                });
            }
            caches.extend(keeper.map(|keeper| CacheStatus::of(keeper, census)));
        }

        let tracking = world.keepers.values().any(|keeper| keeper.agenda().is_tracked());
        let vitals = engine.vitals.lock();
        let recent: Vec<&Sample> = vitals.samples.iter().rev().take(10).collect();
        let sources: Vec<SourceStatus> =
            world.sources.iter().map(|(name, supply)| SourceStatus::of(name, supply, &caches, &recent)).collect();
        let (role, leader) = match engine.role() {
            Role::Leader => ("leader", None),
            Role::Standby(leader) => ("standby", Some(leader)),
            Role::Starting | Role::OneShot => ("starting", None),
        };
        let mut status = Self {
            healthy: true,
            summary: String::new(),
            version: env!("CARGO_PKG_VERSION"),
            name: world.settings.name.clone(),
            role,
            leader,
            uptime_seconds: (time::now() - engine.started_at) / 1000,
            is_stalled: caches.iter().any(|cache| cache.is_stalled) || sources.iter().any(|source| source.is_stalled),
            troubles: engine.raised(),
            redis: vitals.info.clone(),
            tracking,
            hit_ratio: recent.iter().find_map(|sample| sample.hit_ratio),
            kept_share: vitals.share,
            dips: vitals.dips.iter().rev().cloned().collect(),
            reloads: vitals.reloads,
            failed_reloads: vitals.failed_reloads,
            rules,
            caches,
            sources,
        };
        status.troubles.extend(health::troubles(&status));
        status.troubles.sort_by_key(|trouble| trouble.severity);
        status.healthy = status.troubles.iter().all(|trouble| trouble.severity != Severity::Error);
        status.summary = status.summarize();
        status
    }

    pub fn total(&self) -> Counts {
        self.caches.iter().fold(Counts::default(), |mut total, cache| {
            total += cache.counts;
            total
        })
    }

    pub fn has_trouble(&self, topic: &str) -> bool {
        self.troubles.iter().any(|trouble| trouble.topic == topic)
    }

    /// No error, and the keys of each open rule are in Redis.
    pub fn is_ready(&self) -> bool {
        let is_warm = || self.rules.iter().all(|rule| rule.phase != Phase::Open || !is_warming(rule.counts));
        self.healthy && (self.leader.is_some() || (self.role == "leader" && is_warm()))
    }

    fn summarize(&self) -> String {
        let total = self.total();
        let work = match &self.leader {
            Some(leader) => format!("standing by for {leader}"),
            None => format!("{} of {} warm", number(total.warm + total.missing), count(total.kept, "key")),
        };
        match (self.healthy, self.troubles.len()) {
            (true, 0) if self.leader.is_none() && is_warming(total) => format!("Warming: {work}"),
            (true, 0) => format!("All is well: {work}"),
            (true, warnings) => format!("Running with {}: {work}", count(warnings, "warning")),
            (false, _) => format!(
                "Trouble: {}; {work}",
                self.troubles
                    .iter()
                    .filter(|trouble| trouble.severity == Severity::Error)
                    .map(|trouble| trouble.topic.as_str())
                    .collect::<Vec<_>>()
                    .join(", ")
            ),
        }
    }

    pub fn answer(&self) -> Answer {
        Answer::new(self, self.healthy)
    }
}

impl CacheStatus {
    fn of(keeper: &Keeper, census: Census) -> Self {
        let example = |example: Option<(Id, String)>| {
            example.map(|(id, reason)| format!("{}: {reason}", keeper.cache.key.render(&id)))
        };
        let ((lapses, losses), recent_lapses) = {
            let agenda = keeper.agenda();
            (agenda.losses(), agenda.recent_lapses(time::now()))
        };
        let held = keeper.guard.lock().hold.clone();
        Self {
            name: keeper.cache.name.clone(),
            source: keeper.cache.source.clone(),
            counts: census.total,
            failure: keeper
                .failure()
                .filter(|failure| !matches!(failure, Failure::Held))
                .map(|failure| failure.to_string()),
            held,
            foreign_example: example(census.foreign_example),
            failed_example: example(census.failed_example),
            lapses,
            recent_lapses,
            losses,
            writes: Counter::ALL.iter().map(|&(counter, name)| (name, keeper.count(counter))).collect(),
            steady_rate: census.steady_rate,
            expiries: census.expiries,
            expiry_step_ms: census.expiry_step,
            is_stalled: keeper.is_stalled(),
        }
    }
}

impl SourceStatus {
    fn of(name: &str, supply: &Supply, caches: &[CacheStatus], recent: &[&Sample]) -> Self {
        let (station, traffic, lag) = (&supply.station, supply.station.traffic(), supply.station.last_lag());
        Self {
            name: name.to_owned(),
            rate: supply.limits.rate,
            workers: supply.limits.workers,
            current_rate: recent.iter().filter_map(|sample| sample.rates.get(name)).fold(0.0, |sum, rate| sum + rate)
                / recent.len().max(1) as f64,
            needed_rate: caches
                .iter()
                .filter(|cache| cache.source == name)
                .fold(0.0, |sum, cache| sum + cache.steady_rate),
            ids_read: traffic.ids,
            queries: traffic.queries,
            errors: traffic.errors,
            paused: station.is_paused(),
            breaker_open: station.is_breaker_open(),
            slowed: station.is_slowed(),
            lag_seconds: if let Some(Lag::Behind(lag)) = lag {
                Some(lag.min(365 * time::DAY) as f64 / 1000.0)
            } else {
                None
            },
            unknown_lag: if let Some(Lag::Unknown(remedy)) = lag { Some(remedy) } else { None },
            is_stalled: station.is_stalled(),
        }
    }
}

/// A few keys are always absent for a moment, because the application has just deleted them.
fn is_warming(counts: Counts) -> bool {
    counts.absent * 100 > counts.kept
}
