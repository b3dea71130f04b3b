//! `keepwarm warm`

use std::fmt;

use anyhow::{Result, ensure};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::text::{count, number};
use super::{Answer, Reporter, chosen_rules, ids_of};
use crate::config::ListSource;
use crate::engine::Engine;
use crate::refresh::Keeper;
use crate::scheduler::{Lane, Progress};
use crate::time::{self, SECOND};

/// Batches that may fail in a row before the command gives up. That takes about two seconds.
const TRIES: u32 = 5;

#[derive(Debug, clap::Args, Serialize, Deserialize)]
pub struct Warm {
    /// The rules [default: those that are active]
    rules: Vec<String>,
}

#[derive(Serialize)]
pub struct Warmed {
    caches: Vec<CacheResult>,
    /// Why a cache was not finished, or a rule was left out.
    errors: Vec<String>,
    seconds: f64,
    through_daemon: bool,
}

#[derive(Serialize)]
struct CacheResult {
    cache: String,
    #[serde(flatten)]
    progress: Progress,
}

impl Warm {
    pub async fn run(self, engine: &Engine, reporter: &Reporter) -> Result<Answer> {
        let (world, pauses, now) = (engine.world(), engine.pauses(), Timestamp::now());
        let is_ready = |rule: &crate::config::Rule| {
            !pauses.rules.contains(&rule.name) && (rule.list != ListSource::Fed || world.lists.contains_key(&rule.name))
        };
        let rules = chosen_rules(&world, &self.rules, |rule| rule.calendar.phase(now).is_active() && is_ready(rule))?;
        let mut lists = Vec::new();
        for rule in &rules {
            ensure!(!pauses.rules.contains(&rule.name), "rule {0} is paused. Run `keepwarm resume {0}`", rule.name);
            ensure!(rule.calendar.window(now).is_some(), "rule {} has ended", rule.name);
            let summons = (!rule.calendar.phase(now).is_active()).then(|| engine.summon(&rule.name));
            lists.push((&rule.cache.name, ids_of(engine, &world, rule)?, summons));
        }
        let work =
            world.keepers.iter().filter(|(name, _)| lists.iter().any(|list| list.0 == *name)).map(|(name, keeper)| {
                let ids = lists.iter().filter(|list| list.0 == name).flat_map(|list| list.1.iter());
                (keeper, tokio::task::block_in_place(|| keeper.errand(ids, Lane::Reread, true)))
            });
        Ok(Warmed::await_all(engine, work.collect(), Some(reporter)).await)
    }
}

impl Warmed {
    pub async fn await_all(
        engine: &Engine,
        work: Vec<(&std::sync::Arc<Keeper>, crate::refresh::Errand)>,
        reporter: Option<&Reporter>,
    ) -> Answer {
        let started = time::now();
        let show_progress = async {
            loop {
                let (done, total) = work
                    .iter()
                    .map(|(_, errand)| errand.progress())
                    .fold((0, 0), |sum, progress| (sum.0 + progress.done(), sum.1 + progress.keys));
                reporter.inspect(|reporter| reporter.report("warming", done, total));
                time::sleep(SECOND / 10).await;
            }
        };
        let mut waits = Vec::new();
        for (_, errand) in &work {
            waits.push(errand.finish(TRIES));
        }
        let results = tokio::select! {
            results = futures_util::future::join_all(waits) => results,
            never = show_progress => never,
        };
        let errors: Vec<String> =
            results.iter().filter_map(|result| Some(format!("{:#}", result.as_ref().err()?))).collect();
        let result = |(keeper, errand): &(&std::sync::Arc<Keeper>, crate::refresh::Errand)| {
            let mut progress = errand.progress();
            progress.examples.iter_mut().for_each(|(id, _)| *id = keeper.cache.key.render(id).into());
            CacheResult { cache: keeper.cache.name.clone(), progress }
        };
        let caches: Vec<CacheResult> = work.iter().map(result).collect();
        let is_yes =
            errors.is_empty() && caches.iter().all(|cache| cache.progress.failed + cache.progress.foreign == 0);
        Answer::new(
            &Self {
                caches,
                errors,
                seconds: (time::now() - started) as f64 / 1000.0,
                through_daemon: engine.is_daemon(),
            },
            is_yes,
        )
    }
}

impl fmt::Display for Warmed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.caches.is_empty() {
            return writeln!(f, "No rule is active and has a list. Name one to warm it ahead of its window.");
        }
        for CacheResult { cache, progress } in &self.caches {
            let Progress { keys, filled, replaced, unchanged, missing, foreign, failed, examples } = progress;
            let parts = [
                (filled, "filled"),
                (replaced, "replaced"),
                (unchanged, "unchanged"),
                (missing, "without a row"),
                (foreign, "foreign and left"),
                (failed, "failed"),
                (&(keys - progress.done()), "not written"),
            ];
            let parts: Vec<String> = parts
                .iter()
                .filter(|(count, _)| **count > 0)
                .map(|(count, what)| format!(", {} {what}", number(**count)))
                .collect();
            writeln!(f, "{cache}: {}{}", count(*keys, "key"), parts.concat())?;
            examples.iter().try_for_each(|(key, reason)| writeln!(f, "  {key}: {reason}"))?;
        }
        self.errors.iter().try_for_each(|error| writeln!(f, "Stopped: {error}."))?;
        writeln!(
            f,
            "Took {:.1}s, {}.",
            self.seconds,
            if self.through_daemon { "through the daemon" } else { "with no daemon running" }
        )
    }
}
