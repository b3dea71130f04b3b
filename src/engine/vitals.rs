//! What the daemon has measured lately, for `status`, `report` and the status page.

use std::collections::{BTreeMap, VecDeque};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Engine, Severity};
use crate::cache::Info;
use crate::calendar::Window;
use crate::refresh::Keeper;
use crate::scheduler::{Census, Tally};
use crate::time::{self, Millis};

#[derive(Default)]
pub struct Vitals {
    /// One a second, oldest first.
    pub samples: VecDeque<Sample>,
    pub info: Option<Info>,
    pub dips: VecDeque<Dip>,
    pub events: VecDeque<Event>,
    /// By rule: its current window, or its last.
    pub histories: BTreeMap<String, History>,
    /// By cache, with the time it was taken. Counting a million keys is too slow to do for every request.
    pub censuses: BTreeMap<String, (Millis, Census)>,
    /// The share of the keys that is kept while Redis is full.
    pub share: Option<f64>,
    pub reloads: u64,
    pub failed_reloads: u64,
}

#[derive(Debug, Clone, Serialize)]
pub struct Sample {
    pub at: Timestamp,
    /// Of the application's lookups, if it made any.
    pub hit_ratio: Option<f64>,
    /// Ids read each second, by source.
    pub rates: BTreeMap<String, f64>,
}

/// A fall in the application's hit ratio, which is over before anyone looks.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Dip {
    pub at: Timestamp,
    pub seconds: u32,
    pub usual_ratio: f64,
    pub lowest_ratio: f64,
    pub expired_keys: u64,
    pub evicted_keys: u64,
    /// Some of the keys that expired or were removed at that moment.
    pub keys: Vec<String>,
}

/// A trouble that began.
#[derive(Debug, Clone, Serialize)]
pub struct Event {
    pub at: Timestamp,
    pub severity: Severity,
    pub message: String,
}

/// What happened to a rule's keys in one window and its lead.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct History {
    pub window: Window,
    pub first_seen: Timestamp,
    pub last_seen: Timestamp,
    /// How long a daemon kept the keys in between.
    pub kept_seconds: f64,
    pub keys: u64,
    pub missing_rows: u64,
    #[serde(flatten)]
    pub tally: Tally,
    /// The most ids that the rule's source read in a second, for all of its caches, and its `rate` then.
    pub peak_rate: f64,
    pub budget: usize,
}

impl Engine {
    /// A cache's census, taken again if the last is older than `most_age` or than its size makes worthwhile.
    pub fn census(&self, keeper: &Keeper, most_age: Millis) -> Census {
        let (name, now) = (&keeper.cache.name, time::now());
        let most_age = most_age.min(Millis::from(keeper.agenda().slots()) / 200);
        if let Some((_, census)) = self.vitals.lock().censuses.get(name).filter(|(at, _)| now - at < most_age) {
            return census.clone();
        }
        let census = keeper.agenda().census(now);
        self.vitals.lock().censuses.insert(name.clone(), (now, census.clone()));
        census
    }

    /// The reads each second that a cache's listed keys take, by a census that is at most `most_age` old.
    pub fn steady_rate(&self, keeper: &Keeper, most_age: Millis) -> f64 {
        let known = self
            .vitals
            .lock()
            .censuses
            .get(&keeper.cache.name)
            .filter(|(at, _)| time::now() - at < most_age)
            .map(|(_, census)| census.steady_rate);
        known.unwrap_or_else(|| self.census(keeper, 0).steady_rate)
    }
}

/// Appends to a list that keeps only its last `most` items.
pub fn remember<T>(list: &mut VecDeque<T>, most: usize, item: T) {
    list.push_back(item);
    list.drain(..list.len().saturating_sub(most));
}
