//! The commands that need an engine, one file each. The daemon runs them for the control socket, and the CLI runs the
//! same code when there is no daemon.

mod check;
mod control;
mod demand;
mod diff;
mod explain;
mod feed;
mod footprint;
mod forecast;
mod health;
mod hot;
mod plan;
mod ready;
mod report;
mod status;
pub mod text;
mod warm;

use std::fmt::Display;
use std::sync::Arc;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::config::Rule;
use crate::engine::{Basis, Engine, World};
use crate::problem::Problem;
pub use check::check_offline;
pub use hot::{HotKey, hottest};
pub use status::{CacheStatus, RuleStatus, SourceStatus, Status};

#[derive(Debug, clap::Subcommand, Serialize, Deserialize)]
pub enum Request {
    /// Re-read and confirm every key of some rules once
    Warm(warm::Warm),
    /// Validate the files, lists, connections, queries and budget
    Check(check::Check),
    /// Show what would be written beside what Redis holds; writes nothing
    Diff(diff::Diff),
    /// Show the coming windows, with warm-up time, load and memory
    Plan(plan::Plan),
    /// Say go or no-go for a rule, read back from Redis
    Ready(ready::Ready),
    /// Give a rule a new version of its list
    Feed(feed::Feed),
    /// Say whether all is well, and if not, what to do
    Status,
    /// Say why a key is kept or not, and what happens to it next
    Explain(explain::Explain),
    /// List the hottest keys in the access stats
    Hot(hot::Hot),
    /// Sum up a rule's current or last window
    Report(report::Report),
    /// Stop reading a rule's keys or a source; their TTLs are still extended
    Pause(control::Target),
    /// End a pause
    Resume(control::Target),
    /// Re-read some keys now
    Refresh(control::Refresh),
    /// End a cache's hold, accepting its cause
    Accept(control::Accept),
}

impl Request {
    pub async fn run(self, engine: &Arc<Engine>, reporter: &Reporter) -> Result<Answer> {
        match self {
            Self::Warm(warm) => warm.run(engine, reporter).await,
            Self::Check(check) => check.run(engine).await,
            Self::Diff(diff) => diff.run(engine).await,
            Self::Plan(plan) => plan.run(engine).await,
            Self::Ready(ready) => ready.run(engine, reporter).await,
            Self::Feed(feed) => feed.run(engine).await,
            Self::Status => Ok(Status::of(engine, 0).answer()),
            Self::Explain(explain) => explain.run(engine).await,
            Self::Hot(hot) => hot.run(engine),
            Self::Report(report) => report.run(engine).await,
            Self::Pause(target) => target.set_paused(engine, true).await,
            Self::Resume(target) => target.set_paused(engine, false).await,
            Self::Refresh(refresh) => refresh.run(engine).await,
            Self::Accept(accept) => accept.run(engine).await,
        }
    }

    /// Where the answer's attachment goes.
    pub fn destination(&self) -> Option<&std::path::Path> {
        match self {
            Self::Ready(ready) => ready.csv.as_deref(),
            Self::Hot(hot) => hot.export.as_deref(),
            _ => None,
        }
    }

    /// Whether it may take long, and so is called off when its client goes.
    pub fn is_long(&self) -> bool {
        matches!(self, Self::Warm(_) | Self::Check(_) | Self::Diff(_) | Self::Plan(_) | Self::Ready(_))
    }

    /// How its plan is loaded when no daemon runs. Commands that an operator needs in an emergency work from the last
    /// good plan if they must.
    pub fn basis(&self) -> Option<Basis> {
        match self {
            Self::Check(_) | Self::Status => None,
            Self::Warm(_) | Self::Diff(_) | Self::Plan(_) | Self::Ready(_) | Self::Refresh(_) => Some(Basis::Fresh),
            _ => Some(Basis::Files),
        }
    }
}

/// A command's result, for people and for programs.
#[derive(Debug, Serialize, Deserialize)]
pub struct Answer {
    pub text: String,
    pub json: serde_json::Value,
    /// False is a failure or a "no".
    pub is_yes: bool,
    /// The contents of the file that the command was asked to write.
    pub attachment: Option<String>,
}

impl Answer {
    pub fn new(output: &(impl Serialize + Display), is_yes: bool) -> Self {
        Self {
            text: output.to_string(),
            json: serde_json::to_value(output).expect("a result serializes"),
            is_yes,
            attachment: None,
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    pub label: String,
    pub done: u64,
    pub total: u64,
}

pub struct Reporter(watch::Sender<Progress>);

impl Reporter {
    pub fn new() -> (Self, watch::Receiver<Progress>) {
        let (sender, receiver) = watch::channel(Progress::default());
        (Self(sender), receiver)
    }

    fn report(&self, label: &str, done: u64, total: u64) {
        self.0.send_replace(Progress { label: label.to_owned(), done, total });
    }
}

/// What the daemon sends back.
#[derive(Debug, Serialize, Deserialize)]
pub enum Message {
    Progress(Progress),
    Answer(Answer),
    Problem(Problem),
    Error(String),
}

impl From<Result<Answer>> for Message {
    fn from(result: Result<Answer>) -> Self {
        result.map_or_else(
            |error| error.downcast().map_or_else(|error| Self::Error(format!("{error:#}")), Self::Problem),
            Self::Answer,
        )
    }
}

/// The named rules, or else those that `by_default` picks.
fn chosen_rules(world: &World, names: &[String], by_default: impl Fn(&Rule) -> bool) -> Result<Vec<Arc<Rule>>> {
    if names.is_empty() {
        return Ok(world.plan.rules.values().filter(|rule| by_default(rule)).cloned().collect());
    }
    names.iter().map(|name| world.rule(name).cloned()).collect()
}

/// A rule's ids as they stand: its list, or the hot set. The error says why it has none.
fn ids_of(engine: &Engine, world: &World, rule: &Rule) -> Result<Arc<crate::whitelist::IdList>> {
    use crate::config::ListSource;
    world.keeper(&rule.cache.name)?;
    match (&rule.list, world.lists.get(&rule.name)) {
        (_, Some(list)) => Ok(list.ids.clone()),
        (ListSource::Hot(hot), _) => {
            let mut list = crate::whitelist::ListBuilder::default();
            for (id, _) in engine.intake.lock().hot(&rule.cache.name, hot.top) {
                list.push(&id, 0)?;
            }
            Ok(Arc::new(list.finish()?))
        }
        _ if rule.calendar.window(jiff::Timestamp::now()).is_none() => anyhow::bail!("rule {} has ended", rule.name),
        (ListSource::Fed, _) => anyhow::bail!("rule {0} has no list yet. Run `keepwarm feed {0} FILE`", rule.name),
        _ => anyhow::bail!("the ids_query of rule {} has not succeeded yet", rule.name),
    }
}
