//! `keepwarm ready`

mod read_back;
mod verdict;

use std::path::PathBuf;

use anyhow::Result;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Answer, Reporter, ids_of, text};
use crate::calendar::Phase;
use crate::engine::Engine;
use crate::time::{self, Millis, NEVER, SECOND};

/// Exceptions of each kind that are remembered, unless all are to be written to a file.
const REMEMBERED: u64 = 1000;

#[derive(Debug, clap::Args, Serialize, Deserialize)]
pub struct Ready {
    /// The rule
    rule: String,
    /// Wait until it is ready, or for at most this long
    #[arg(long, value_name = "DURATION", num_args = 0..=1, require_equals = true, default_missing_value = "365d", value_parser = time::parse)]
    wait: Option<Millis>,
    /// Also read every key from the source, within the budget, and list those whose value or staged value differs
    #[arg(long)]
    verify: bool,
    /// Write every exception to this CSV file, or - for stdout
    #[arg(long, value_name = "FILE")]
    pub csv: Option<PathBuf>,
}

#[derive(Default, Serialize)]
struct Readiness {
    rule: String,
    ready: bool,
    reasons: Vec<String>,
    notes: Vec<String>,
    keys: u64,
    warm: u64,
    no_such_row: u64,
    absent: u64,
    /// Foreign, or impossible to build.
    failed: u64,
    /// With `--verify`.
    differing: u64,
    unstaged: u64,
    earliest_expiry: Option<Timestamp>,
    /// The first thousand, the worst first.
    exceptions: Vec<Exception>,
    /// Nothing that a daemon will do can make it ready.
    #[serde(skip)]
    is_hopeless: bool,
    /// Keys that have no row now, and a staged one.
    #[serde(skip)]
    to_be_published: u64,
    #[serde(skip)]
    lists_all: bool,
    #[serde(skip)]
    earliest_row: Option<Millis>,
    #[serde(skip)]
    earliest_marker: Option<Millis>,
}

#[derive(Clone, Serialize)]
struct Exception {
    key: String,
    id: String,
    line: u32,
    state: KeyState,
    detail: String,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
enum KeyState {
    Failed,
    Foreign,
    Differs,
    Absent,
    NoSuchRow,
    Warm,
}

impl KeyState {
    fn name(self) -> &'static str {
        ["failed", "foreign", "differs", "absent", "no such row", "warm"][self as usize]
    }
}

impl Ready {
    pub async fn run(self, engine: &Engine, reporter: &Reporter) -> Result<Answer> {
        let give_up_at = time::now() + self.wait.unwrap_or(0);
        let mut readiness = loop {
            let started = time::now();
            let readiness = self.assess(engine, reporter, self.wait.is_none()).await?;
            if readiness.ready || readiness.is_hopeless || time::now() >= give_up_at || !engine.is_daemon() {
                let lacks_some =
                    self.csv.is_some() && readiness.keys - readiness.warm > readiness.exceptions.len() as u64;
                break if (self.verify || lacks_some) && self.wait.is_some() {
                    self.assess(engine, reporter, true).await?
                } else {
                    readiness
                };
            }
            reporter.report("waiting", readiness.warm + readiness.no_such_row, readiness.keys);
            // Reading a large rule back is work for Redis, so it may take at most a quarter of the time.
            time::sleep((3 * (time::now() - started)).max(SECOND / 4).min(give_up_at - time::now())).await;
        };
        readiness.exceptions.sort_by_key(|exception| (exception.state, exception.line));
        let row = |exception: &Exception| {
            let Exception { key, id, line, state, detail } = exception.clone();
            [id, key, state.name().into(), line.to_string(), detail]
        };
        let attachment = self
            .csv
            .as_ref()
            .map(|_| text::spreadsheet(["id", "key", "state", "line", "detail"], readiness.exceptions.iter().map(row)));
        readiness.exceptions.truncate(REMEMBERED as usize);
        Ok(Answer { attachment, ..Answer::new(&readiness, readiness.ready) })
    }

    /// While waiting, it is not `thorough`: it neither verifies nor lists every exception.
    async fn assess(&self, engine: &Engine, reporter: &Reporter, thorough: bool) -> Result<Readiness> {
        let (world, verify, lists_all) = (engine.world(), thorough && self.verify, thorough && self.csv.is_some());
        let rule = world.rule(&self.rule)?;
        let (keeper, mut readiness) =
            (world.keeper(&rule.cache.name)?, Readiness { rule: rule.name.clone(), lists_all, ..Readiness::default() });
        let list = match ids_of(engine, &world, rule) {
            Ok(list) => list,
            Err(error) => {
                return Ok(Readiness {
                    reasons: vec![error.to_string()],
                    is_hopeless: rule.calendar.phase(Timestamp::now()) == Phase::Ended,
                    ..readiness
                });
            }
        };
        let mut start = 0;
        while start < list.len() {
            let end = list.len().min(start + keeper.most_keys());
            readiness.read_back(engine, keeper, &list, start..end, verify).await?;
            if verify || self.wait.is_none() {
                reporter.report(if verify { "verifying" } else { "reading back" }, end as u64, list.len() as u64);
            }
            start = end;
        }
        let earliest = readiness.earliest_row.into_iter().chain(readiness.earliest_marker).min();
        readiness.earliest_expiry = earliest.filter(|&at| at < NEVER).map(time::wall);
        readiness.judge(engine, keeper, rule);
        Ok(readiness)
    }
}
