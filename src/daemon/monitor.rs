//! The daemon's view of itself: measures every second, logs what changes, feeds systemd and stores the state.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use jiff::Timestamp;
use sd_notify::NotifyState;

use super::dips::{Detector, Interval};
use super::notify;
use super::pressure::{Pressure, Reading};
use crate::calendar::Phase;
use crate::engine::{Engine, Event, History, Sample, Severity, Trouble, World, remember};
use crate::ops::Status;
use crate::refresh::Counter;
use crate::state::Topic;
use crate::time::{self, MINUTE, Millis, SECOND};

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
    let dips = engine.state.fact(Topic::Dips, "").await?.unwrap_or_default();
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
        write_histories(&engine, &world, &sample, seconds).await?;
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

async fn write_histories(engine: &Engine, world: &World, sample: &Sample, seconds: f64) -> Result<()> {
    let tallies: BTreeMap<_, _> = world.keepers.values().flat_map(|keeper| keeper.agenda().take_tallies()).collect();
    for (name, rule) in world.plan.rules.iter().filter(|_| engine.is_leader()) {
        let (phase, tally) = (rule.calendar.phase(sample.at), tallies.get(name));
        let Some(keeper) = world.keepers.get(&rule.cache.name).filter(|_| phase.is_active() || tally.is_some()) else {
            continue;
        };
        if !engine.vitals.lock().histories.contains_key(name)
            && let Some(stored) = engine.state.fact(Topic::History, name).await?
        {
            engine.vitals.lock().histories.insert(name.clone(), stored);
        }
        let counts = engine.census(keeper, MINUTE).rules.get(name).copied();
        let window = rule.calendar.window(sample.at).filter(|_| phase.is_active());
        let mut vitals = engine.vitals.lock();
        // A window whose end is moved is still the same window.
        if let Some(window) =
            window.filter(|window| vitals.histories.get(name).is_none_or(|history| history.window.from != window.from))
        {
            let (first_seen, last_seen) = (sample.at, sample.at);
            let fresh = History {
                window,
                first_seen,
                last_seen,
                kept_seconds: 0.0,
                keys: 0,
                missing_rows: 0,
                tally: Default::default(),
                peak_rate: 0.0,
                budget: 0,
            };
            vitals.histories.insert(name.clone(), fresh);
        }
        let Some(history) = vitals.histories.get_mut(name) else { continue };
        history.tally.lapses += tally.map_or(0, |tally| tally.lapses);
        history.tally.changed += tally.map_or(0, |tally| tally.changed);
        if sample.rates[&rule.cache.source] >= history.peak_rate {
            (history.peak_rate, history.budget) =
                (sample.rates[&rule.cache.source], keeper.station.budget.limits().rate);
        }
        if let Some((window, counts)) = window.zip(counts) {
            history.kept_seconds += if history.first_seen < sample.at { seconds } else { 0.0 };
            (history.window, history.last_seen, history.keys, history.missing_rows) =
                (window, sample.at, counts.kept, counts.missing);
        }
    }
    Ok(())
}

/// Logs troubles as they come and go, and tells systemd. Its watchdog is fed only while the scheduler makes progress.
pub async fn announce(engine: Arc<Engine>) -> Result<()> {
    let watchdog = sd_notify::watchdog_enabled().map(|timeout| timeout.as_millis() as Millis);
    let (mut known, mut phases, mut summary) =
        (BTreeMap::<String, (Trouble, Millis)>::new(), BTreeMap::<String, Phase>::new(), String::new());
    loop {
        let (status, now) = (Status::of(&engine, MINUTE), time::now());
        for topic in known
            .extract_if(.., |topic, _| status.troubles.iter().all(|trouble| trouble.topic != *topic))
            .map(|(topic, _)| topic)
        {
            tracing::info!("resolved: {topic}");
        }
        for trouble in &status.troubles {
            // A count in the message changes all the time, so that alone is not news.
            let words = |trouble: &Trouble| {
                trouble.message.replace(|c: char| c.is_ascii_digit() && trouble.topic != "reload", "")
            };
            let is_news = |(old, at): &(Trouble, Millis)| {
                now - at > 5 * MINUTE
                    || (words(old) != words(trouble) && (trouble.topic == "reload" || now - at > 10 * SECOND))
            };
            if known.get(&trouble.topic).is_none_or(is_news) {
                match trouble.severity {
                    Severity::Error => tracing::error!("{trouble}"),
                    Severity::Warning => tracing::warn!("{trouble}"),
                }
                remember(
                    &mut engine.vitals.lock().events,
                    30,
                    Event { at: Timestamp::now(), severity: trouble.severity, message: trouble.message.clone() },
                );
                known.insert(trouble.topic.clone(), (trouble.clone(), now));
            }
        }
        for rule in status.rules.iter().filter(|rule| phases.insert(rule.name.clone(), rule.phase) != Some(rule.phase))
        {
            tracing::info!(
                rule = rule.name,
                keys = rule.listed,
                "the rule {}",
                match rule.phase {
                    Phase::Waiting => "is waiting",
                    Phase::Lead => "is warming",
                    Phase::Open => "is open",
                    Phase::Ended => "has ended",
                }
            );
        }
        if status.summary != summary {
            summary = status.summary;
            notify(&[NotifyState::Status(&summary.replace('\n', " "))]);
        }
        if watchdog.is_some() && !status.is_stalled {
            notify(&[NotifyState::Watchdog]);
        }
        time::sleep(watchdog.map_or(SECOND / 2, |timeout| (timeout / 3).min(SECOND / 2))).await;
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
