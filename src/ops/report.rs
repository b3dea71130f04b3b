//! `keepwarm report`

use std::fmt;

use anyhow::{Context, Result};
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};

use super::Answer;
use super::text::{self, number, rate};
use crate::engine::{Engine, History};
use crate::state::Topic;
use crate::time::{self, Millis};

#[derive(Debug, clap::Args, Serialize, Deserialize)]
pub struct Report {
    /// The rule. It may have been removed since
    rule: String,
}

#[derive(Serialize)]
struct Summary {
    rule: String,
    #[serde(skip)]
    zone: TimeZone,
    #[serde(flatten)]
    history: History,
}

impl Report {
    pub async fn run(self, engine: &Engine) -> Result<Answer> {
        let (world, live) = (engine.world(), engine.vitals.lock().histories.get(&self.rule).cloned());
        let history = if live.is_some() { live } else { engine.state.fact(Topic::History, &self.rule).await? };
        if history.is_none() {
            world.rule(&self.rule)?;
        }
        let history =
            history.with_context(|| format!("this instance has not kept the keys of rule {} yet", self.rule))?;
        let zone = world.plan.rules.get(&self.rule).map_or(TimeZone::UTC, |rule| rule.calendar.zone.clone());
        Ok(Answer::new(&Summary { rule: self.rule, zone, history }, true))
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let history = &self.history;
        let (from, until) =
            (history.window.from.unwrap_or(history.first_seen), history.window.until.unwrap_or(history.last_seen));
        writeln!(f, "{}: {} to {}", self.rule, text::local(from, &self.zone), text::local(until, &self.zone))?;
        let (kept, span) = (
            (history.kept_seconds * 1000.0) as Millis,
            history.last_seen.as_millisecond() - history.first_seen.as_millisecond(),
        );
        for (label, value) in [
            ("keys", number(history.keys)),
            ("lapses", number(history.tally.lapses)),
            ("changed values", number(history.tally.changed)),
            ("missing rows", number(history.missing_rows)),
            (
                "peak source load",
                format!(
                    "{}, where the budget is {} plus one batch",
                    rate(history.peak_rate),
                    rate(history.budget as f64)
                ),
            ),
            (
                "kept for",
                format!(
                    "{} of {}, lead included; lapses are counted only meanwhile",
                    time::human(kept.min(span)),
                    time::human(span)
                ),
            ),
        ] {
            writeln!(f, "  {label:18}{value}")?;
        }
        Ok(())
    }
}
