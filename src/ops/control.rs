//! `keepwarm pause`, `resume`, `refresh` and `accept`

use std::fmt;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use super::Answer;
use super::warm::Warmed;
use crate::engine::{Engine, names};
use crate::problem::quote;
use crate::scheduler::Lane;
use crate::time::{self, MINUTE, SECOND};

#[derive(Debug, clap::Args, Serialize, Deserialize)]
pub struct Target {
    /// A rule or a source
    name: String,
    /// The source is meant, where a rule has the same name
    #[arg(long)]
    source: bool,
}

#[derive(Debug, clap::Args, Serialize, Deserialize)]
pub struct Refresh {
    /// Whole keys, such as product:42
    #[arg(required = true)]
    keys: Vec<String>,
}

#[derive(Debug, clap::Args, Serialize, Deserialize)]
pub struct Accept {
    /// The cache that is held
    cache: String,
}

#[derive(Serialize)]
struct Done {
    message: String,
    daemon_running: bool,
}

impl fmt::Display for Done {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "{}.{}",
            self.message,
            if self.daemon_running { "" } else { " No daemon is running; this is stored for the next run." }
        )
    }
}

fn done(engine: &Engine, message: String) -> Result<Answer> {
    Ok(Answer::new(&Done { message, daemon_running: engine.is_daemon() }, true))
}

impl Target {
    pub async fn set_paused(self, engine: &Engine, paused: bool) -> Result<Answer> {
        let (world, pauses, name) = (engine.world(), engine.pauses(), self.name);
        let is_rule = !self.source && (world.plan.rules.contains_key(&name) || pauses.rules.contains(&name));
        if !is_rule && !world.sources.contains_key(&name) && !pauses.sources.contains(&name) {
            bail!(
                "there is no rule or source {name:?}. Rules: {}. Sources: {}",
                names(world.plan.rules.keys()),
                names(world.sources.keys())
            );
        }
        let change = |pauses: &mut crate::engine::Pauses| {
            let set = if is_rule { &mut pauses.rules } else { &mut pauses.sources };
            if paused {
                set.insert(name.clone())
            } else {
                set.remove(&name)
            };
        };
        engine.change_pauses(change).await?;
        let what = format!("{} {name}", if is_rule { "Rule" } else { "Source" });
        done(
            engine,
            if paused {
                format!("{what} is paused: nothing is read or replaced, and TTLs are extended up to max_stale")
            } else {
                format!("{what} is running")
            },
        )
    }
}

impl Refresh {
    pub async fn run(self, engine: &Engine) -> Result<Answer> {
        let (world, mut resolved) = (engine.world(), Vec::new());
        for key in &self.keys {
            let Some(found) = world.resolve(key) else {
                let templates: Vec<&str> = world.plan.caches.values().map(|cache| cache.key.text()).collect();
                bail!("{} is not a key of any cache. Keys look like {}", quote(key), templates.join(", "));
            };
            resolved.push(found);
        }
        let work = world.keepers.values().filter_map(|keeper| {
            let mut ids = resolved
                .iter()
                .filter(|(own, _)| own.cache.name == keeper.cache.name)
                .map(|(_, id)| id.as_str())
                .peekable();
            ids.peek().is_some().then(|| (keeper, keeper.errand(ids, Lane::Asked, true)))
        });
        Ok(Warmed::await_all(engine, work.collect(), None).await)
    }
}

impl Accept {
    pub async fn run(self, engine: &Engine) -> Result<Answer> {
        let world = engine.world();
        let keeper = world.keeper(&self.cache)?;
        let one_read = keeper.station.budget.limits().time_to_read(keeper.agenda().slots() as usize);
        // With no daemon, the round begins only with the operator's next command.
        let one_round =
            keeper.cache.timing.ttl + 2 * one_read + if engine.is_daemon() { 2 * SECOND } else { 10 * MINUTE };
        let Some(hold) = keeper.guard.lock().accept(one_round, time::now()) else {
            return done(engine, format!("Cache {} is not held, so there is nothing to accept", self.cache));
        };
        keeper.retry_now();
        engine.save().await?;
        done(engine, format!("Cache {} is no longer held. Accepted: {}", self.cache, hold.reason))
    }
}
