//! Brings samples from each `[stats]` input to the intake, and the hot sets from there to the keepers.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use jiff::Timestamp;

use crate::config::{Stats, StatsInput};
use crate::engine::{Engine, Severity};
use crate::refresh::Reader;
use crate::source::Cell;
use crate::stats::{Follower, Pattern};
use crate::time::{self, MINUTE, Millis, SECOND};

const RANKING: Millis = SECOND / 2;
const FILE_POLL: Millis = SECOND / 10;

pub async fn rank(engine: Arc<Engine>) -> Result<()> {
    let mut last = time::now();
    loop {
        time::sleep(RANKING).await;
        let elapsed = time::now() - std::mem::replace(&mut last, time::now());
        for (name, keeper) in &engine.world().keepers {
            if engine.intake.lock().heat(name).is_some_and(|heat| heat.tick(elapsed)) {
                engine.apply_heat(keeper);
            }
        }
    }
}

/// Runs for ever. An input that fails is reported and tried again, and the others go on.
pub async fn follow(engine: Arc<Engine>, topic: String, stats: Stats) {
    let mut input = Input { engine: &engine, stats: &stats, follower: None, scores: None, may_monitor: false };
    loop {
        let remedy = match stats.input {
            StatsInput::Http => return,
            StatsInput::Monitor { .. } => "Allow MONITOR for keepwarm's user, or use another input",
            StatsInput::HotKeys { .. } => {
                "HOTKEYS needs Redis 8.6 or later and the permission to run it; or use another input"
            }
            _ => "Check the input's settings; keepwarm keeps trying",
        };
        let polled = input.poll().await;
        let is_refused = polled
            .as_ref()
            .is_err_and(|error| error.downcast_ref::<crate::cache::CacheError>().is_some_and(|error| error.refused));
        let rest = engine.report(&topic, Severity::Warning, polled, remedy);
        time::sleep(rest.unwrap_or(if is_refused { MINUTE } else { stats.every })).await;
    }
}

struct Input<'a> {
    engine: &'a Engine,
    stats: &'a Stats,
    follower: Option<Follower>,
    /// A sorted set's scores at the last poll, and the lowest of them if there were more.
    scores: Option<(HashMap<Vec<u8>, f64>, f64)>,
    may_monitor: bool,
}

impl Input<'_> {
    /// Returns how long to wait before the next poll.
    async fn poll(&mut self) -> Result<Millis> {
        let (engine, &Stats { every, sample_rate, .. }) = (self.engine, self.stats);
        let duty = |burst: &Millis| sample_rate * *burst as f64 / every as f64;
        match &self.stats.input {
            StatsInput::File { path, pattern, key } => {
                let follower = self.follower.get_or_insert_with(|| Follower::new(path.clone()));
                let lines = follower.read().with_context(|| format!("cannot read {}", path.display()))?;
                let pattern = pattern.clone().map(|regex| Pattern { regex, key: key.clone() });
                engine.intake.lock().record_lines(&lines, pattern.as_ref(), sample_rate);
                return Ok(if lines.is_empty() { FILE_POLL } else { 0 });
            }
            StatsInput::SortedSet(set) => self.poll_scores(set).await?,
            StatsInput::Query { source, query } => {
                let mut sink = |cells: &[Cell]| {
                    let mut key = Default::default();
                    cells.first().map(|cell| cell.write_id(&mut key));
                    engine.intake.lock().record(
                        &key,
                        cells.get(1).map_or(Some(1.0), Cell::number).unwrap_or(f64::NAN),
                        sample_rate,
                    );
                    Ok(())
                };
                let station = engine.world().sources.get(source).context("its source has gone")?.station.clone();
                if !station.is_paused() {
                    Reader::new(&station).list(query, Timestamp::now(), &mut sink).await?;
                }
            }
            StatsInput::Monitor { burst } => {
                if !self.may_monitor {
                    engine.redis.may_monitor().await?;
                    self.may_monitor = true;
                }
                let keys = engine.redis.monitor(*burst).await?;
                let mut intake = engine.intake.lock();
                keys.iter().for_each(|key| intake.record(key, 1.0, duty(burst)));
                return Ok(every - burst);
            }
            StatsInput::HotKeys { burst } => {
                let keys = engine.redis.hot_keys(*burst).await?;
                let mut intake = engine.intake.lock();
                keys.iter().for_each(|(key, reads)| intake.record(key, *reads, duty(burst)));
                return Ok(every - burst);
            }
            StatsInput::Http => {}
        }
        Ok(every)
    }

    /// Scores only grow, so accesses are the differences between polls.
    async fn poll_scores(&mut self, set: &str) -> Result<()> {
        let top = self.engine.intake.lock().meters.iter().map(|meter| meter.heat.settings.top).sum::<usize>();
        let depth = (4 * top).clamp(5000, 100_000);
        let scores = self.engine.redis.top_scores(set, depth).await?;
        let (before, floor) = self.scores.take().unwrap_or_default();
        let mut intake = self.engine.intake.lock();
        for (key, score) in &scores {
            // A score that has fallen was reset, and has grown from zero since.
            let grown = score - before.get(key).copied().unwrap_or(floor);
            if grown != 0.0 {
                intake.record(
                    str::from_utf8(key).unwrap_or_default(),
                    if grown < 0.0 { *score } else { grown },
                    self.stats.sample_rate,
                );
            }
        }
        let floor = scores.last().filter(|_| scores.len() >= depth).map_or(0.0, |(_, score)| *score);
        self.scores = Some((scores.into_iter().collect(), floor));
        Ok(())
    }
}
