//! The daemon's view of itself: measures every second, and stores the state.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use jiff::Timestamp;

use super::dips::{Detector, Interval};
use super::history;
use super::pressure::{Pressure, Reading};
use crate::engine::{Engine, Sample, Severity, World, remember};
use crate::refresh::Counter;
use crate::state::Topic;
use crate::time::{self, Millis, SECOND};

const SAMPLES: usize = 600;
/// A crash loses at most this much of what was confirmed and staged.
const SAVE: Millis = SECOND / 10;

#[derive(Default)]
struct Sampler {
    at: Millis,
    ids_read: BTreeMap<String, u64>,
    /// Refused writes and lost keys, over all caches.
    totals: (u64, u64),
    dips: Detector,
    pressure: Pressure,
}

pub async fn sample(engine: Arc<Engine>) -> Result<()> {
    let dips = history::recall(&engine, Topic::Dips, "").await.unwrap_or_default();
    engine.vitals.lock().dips = dips;
    let mut sampler = Sampler { at: time::now(), ..Sampler::default() };
    loop {
        let interval = sampler.read_redis(&engine).await;
        let (world, now) = (engine.world(), time::now());
        let seconds = (now - std::mem::replace(&mut sampler.at, now)).max(SECOND) as f64 / 1000.0;
        let rate = |(name, supply): (&String, &crate::engine::Supply)| {
            let ids = supply.station.traffic().ids;
            (name.clone(), (ids - sampler.ids_read.insert(name.clone(), ids).unwrap_or(0)) as f64 / seconds)
        };
        let sample = Sample {
            at: Timestamp::now(),
            hit_ratio: interval.and_then(|interval| interval.hit_ratio()),
            rates: world.sources.iter().map(rate).collect(),
        };
        sampler.shed(&engine, &world, interval.unwrap_or_default());
        sampler.find_dip(&engine, &world, interval.unwrap_or_default());
        history::record(&engine, &world, &sample, seconds).await;
        remember(&mut engine.vitals.lock().samples, SAMPLES, sample);
        drop(world);
        time::sleep(SECOND).await;
    }
}

impl Sampler {
    async fn read_redis(&self, engine: &Engine) -> Option<Interval> {
        let info = engine.redis.info().await;
        // Some managed servers forbid INFO. That costs the hit ratio and nothing else.
        let answered = match &info {
            Err(error) if !error.refused => Err(error),
            _ => Ok(()),
        };
        engine.report(
            "Redis",
            Severity::Error,
            answered,
            "Check that it is up, and [redis] in keepwarm.toml; keepwarm keeps trying",
        );
        let mut vitals = engine.vitals.lock();
        let before = std::mem::replace(&mut vitals.info, info.ok());
        Interval::between(&before?, vitals.info.as_ref()?)
    }

    fn shed(&mut self, engine: &Engine, world: &World, interval: Interval) {
        let keepers = || world.keepers.values();
        let totals = keepers().fold((0, 0), |(refused, lost), keeper| {
            (refused + keeper.count(Counter::Refused), lost + keeper.agenda().losses().1)
        });
        let before = std::mem::replace(&mut self.totals, totals);
        let (refused_writes, lost) = (totals.0.saturating_sub(before.0), totals.1.saturating_sub(before.1));
        let mut reading = Reading { refused_writes, lost, evicted: interval.evicted, ..Reading::default() };
        let mut bytes = 1;
        for keeper in
            keepers().filter(|_| refused_writes + interval.evicted.min(lost) > 0 || self.pressure.share.is_some())
        {
            let counts = engine.census(keeper, 0).total;
            reading.kept += counts.kept;
            reading.present += counts.warm + counts.missing;
            bytes += counts.kept * (keeper.typical_bytes() as u64 + 120);
        }
        let mut vitals = engine.vitals.lock();
        reading.room =
            vitals.info.as_ref().map_or(Some(0), |info| Some(info.free_memory?.saturating_mul(reading.kept) / bytes));
        self.pressure.update(reading, time::now());
        vitals.share = self.pressure.share;
        drop(vitals);
        keepers().for_each(|keeper| keeper.edit().set_share(self.pressure.share.unwrap_or(1.0), time::now()));
    }

    fn find_dip(&mut self, engine: &Engine, world: &World, interval: Interval) {
        let gone = || world.keepers.values().flat_map(|keeper| keeper.gone_since(time::now() - 3 * SECOND)).collect();
        let Some(dip) = self.dips.second(interval, Timestamp::now(), gone) else { return };
        if dip.seconds == 1 {
            let [from, to] = [dip.usual_ratio, dip.lowest_ratio].map(|ratio| (ratio * 100.0).round());
            tracing::warn!(expired = dip.expired_keys, evicted = dip.evicted_keys, keys = ?dip.keys, "the hit ratio fell from {from}% to {to}%");
        }
        let mut vitals = engine.vitals.lock();
        vitals.dips.pop_back_if(|last| last.at == dip.at);
        remember(&mut vitals.dips, 20, dip.clone());
    }
}

pub async fn persist(engine: Arc<Engine>) -> Result<()> {
    let mut history_at = 0;
    loop {
        let mut saved = engine.save().await;
        if time::now() >= history_at {
            saved = saved.and(save(&engine).await);
            history_at = time::now() + 2 * SECOND;
        }
        let remedy = "Free some disk space. Keys are still kept, but a restart would read them all again";
        time::sleep(if engine.report("state", Severity::Error, saved, remedy).is_some() { SAVE } else { 5 * SECOND })
            .await;
    }
}

/// Stores the hot sets and what has been measured.
pub async fn save(engine: &Engine) -> Result<()> {
    let (histories, dips) = {
        let vitals = engine.vitals.lock();
        (vitals.histories.clone(), vitals.dips.clone())
    };
    for (rule, history) in &histories {
        engine.state.set_fact(Topic::History, rule, history).await?;
    }
    engine.state.set_fact(Topic::Dips, "", &dips).await?;
    engine.save_heat().await
}
