//! `keepwarm hot`

use std::fmt;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::Answer;
use super::text::{self, number};
use crate::engine::Engine;
use crate::scheduler::Status;
use crate::stats::Received;
use crate::time;

#[derive(Debug, clap::Args, Serialize, Deserialize)]
pub struct Hot {
    /// Only this cache
    cache: Option<String>,
    /// How many keys [default: 20, or all for --export]
    #[arg(long, value_name = "N")]
    top: Option<usize>,
    /// Write the keys as a whitelist to this file, or - for stdout
    #[arg(long, value_name = "FILE")]
    pub export: Option<PathBuf>,
}

#[derive(Serialize)]
pub struct HotKey {
    key: String,
    cache: String,
    accesses_per_second: f32,
    state: &'static str,
}

#[derive(Serialize)]
struct HotKeys {
    keys: Vec<HotKey>,
    samples: Received,
    daemon_running: bool,
}

pub fn hottest(engine: &Engine, cache: Option<&str>, most: usize) -> Vec<HotKey> {
    let (world, now) = (engine.world(), time::now());
    let mut keys = Vec::new();
    for (name, keeper) in world.keepers.iter().filter(|(name, _)| cache.is_none_or(|cache| cache == *name)) {
        let hot = engine.intake.lock().hot(name, most);
        for (id, accesses_per_second) in hot {
            let state = match keeper
                .agenda()
                .report(&id, now)
                .filter(|_| engine.is_leader())
                .map(|report| (report.status, report.lacks_row))
            {
                None => "not kept",
                Some((Status::Unknown | Status::Absent, _)) => "absent",
                Some((Status::Foreign, _)) => "foreign",
                Some((Status::Failed, _)) => "failed",
                Some((_, true)) => "no such row",
                Some((_, false)) => "warm",
            };
            keys.push(HotKey { key: keeper.cache.key.render(&id), cache: name.clone(), accesses_per_second, state });
        }
    }
    keys.sort_by(|a, b| b.accesses_per_second.total_cmp(&a.accesses_per_second));
    keys.truncate(most);
    keys
}

impl Hot {
    pub fn run(self, engine: &Engine) -> Result<Answer> {
        self.cache.iter().try_for_each(|cache| engine.world().keeper(cache).map(drop))?;
        let mut keys = hottest(
            engine,
            self.cache.as_deref(),
            self.top.unwrap_or(if self.export.is_some() { usize::MAX } else { 20 }),
        );
        let attachment = self.export.as_ref().map(|path| {
            ensure!(!keys.is_empty(), "there are no hot keys to export");
            ensure!(
                keys.iter().all(|key| key.cache == keys[0].cache),
                "a whitelist is for one cache. Name it: `keepwarm hot {} --export FILE`",
                keys[0].cache
            );
            let names = || keys.iter().map(|key| key.key.as_str());
            // Each of these forms reads back as exactly these keys.
            Ok(match path.extension().and_then(|extension| extension.to_str()) {
                Some("xlsx" | "xls") => {
                    anyhow::bail!("it cannot write Excel files. Export to a .csv, which Excel opens")
                }
                Some("json") => serde_json::to_string_pretty(&names().collect::<Vec<_>>())? + "\n",
                Some("csv") => text::spreadsheet(
                    ["key", "accesses per second"],
                    keys.iter().map(|key| [key.key.clone(), key.accesses_per_second.round().to_string()]),
                ),
                _ => names().flat_map(|key| [key, "\n"]).collect(),
            })
        });
        let attachment = attachment.transpose()?;
        keys.truncate(self.top.unwrap_or(20));
        let samples = engine.intake.lock().received;
        Ok(Answer { attachment, ..Answer::new(&HotKeys { keys, samples, daemon_running: engine.is_daemon() }, true) })
    }
}

impl fmt::Display for HotKeys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.keys.is_empty() {
            writeln!(f, "No key is hot. Access stats come from a [stats] table of keepwarm.toml, or POST /v1/stats.")?;
        } else {
            let row =
                |key: &HotKey| vec![key.key.clone(), text::rate(key.accesses_per_second.into()), key.state.into()];
            text::table(f, &["key", ">accesses", "state"], self.keys.iter().map(row))?;
        }
        let [accepted, unmatched, malformed] =
            [self.samples.accepted, self.samples.unmatched, self.samples.malformed].map(number);
        match self.daemon_running {
            true => writeln!(f, "Samples: {accepted} counted, {unmatched} of no cache, {malformed} malformed."),
            false => writeln!(f, "No daemon is running. This is the hot set that the last one stored."),
        }
    }
}
