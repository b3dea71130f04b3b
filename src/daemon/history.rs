//! Records what happens to each rule's keys in its window, for `report`.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::de::DeserializeOwned;

use crate::calendar::Window;
use crate::engine::{Engine, History, Sample, World};
use crate::scheduler::Tally;
use crate::state::Topic;
use crate::time::MINUTE;

/// A stored record that only reports need. One that cannot be read is no reason to stop keeping keys.
pub async fn recall<T: DeserializeOwned>(engine: &Engine, topic: Topic, name: &str) -> Option<T> {
    engine.state.fact(topic, name).await.inspect_err(|error| tracing::warn!("{error:#}. It starts afresh")).ok()?
}

/// Adds the `seconds` that ended with `sample`.
pub async fn record(engine: &Engine, world: &World, sample: &Sample, seconds: f64) {
    let tallies: BTreeMap<_, _> = world.keepers.values().flat_map(|keeper| keeper.agenda().take_tallies()).collect();
    for (name, rule) in world.plan.rules.iter().filter(|_| engine.is_leader()) {
        let (is_active, tally) = (rule.calendar.phase(sample.at).is_active(), tallies.get(name).copied());
        let Some(keeper) = world.keepers.get(&rule.cache.name).filter(|_| is_active || tally.is_some()) else {
            continue;
        };
        let known = engine.vitals.lock().histories.get(name).cloned();
        let known = if known.is_some() { known } else { recall(engine, Topic::History, name).await };
        let window = rule.calendar.window(sample.at).filter(|_| is_active);
        // A window whose end is moved is still the same window.
        let known = known.filter(|history: &History| window.is_none_or(|window| window.from == history.window.from));
        let Some(mut history) = known.or_else(|| window.map(|window| begin(window, sample.at))) else { continue };

        let (tally, rate) = (tally.unwrap_or_default(), sample.rates[&rule.cache.source]);
        history.tally.lapses += tally.lapses;
        history.tally.changed += tally.changed;
        if rate >= history.peak_rate {
            (history.peak_rate, history.budget) = (rate, keeper.station.budget.limits().rate);
        }
        if let Some((window, counts)) = window.zip(engine.census(keeper, MINUTE).rules.get(name)) {
            history.kept_seconds += if history.first_seen < sample.at { seconds } else { 0.0 };
            (history.window, history.last_seen) = (window, sample.at);
            (history.keys, history.missing_rows) = (counts.kept, counts.missing);
        }
        engine.vitals.lock().histories.insert(name.clone(), history);
    }
}

fn begin(window: Window, at: Timestamp) -> History {
    let (kept_seconds, keys, missing_rows, peak_rate, budget) = Default::default();
    History {
        window,
        first_seen: at,
        last_seen: at,
        kept_seconds,
        keys,
        missing_rows,
        tally: Tally::default(),
        peak_rate,
        budget,
    }
}
