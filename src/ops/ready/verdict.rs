//! Go or no-go, with the reasons.

use std::fmt;

use jiff::Timestamp;

use super::{Exception, Readiness};
use crate::calendar::Phase;
use crate::config::Rule;
use crate::engine::Engine;
use crate::ops::text::{self, count, number, percent};
use crate::refresh::Keeper;
use crate::time;

const SHOWN: usize = 10;

impl Readiness {
    pub(super) fn judge(&mut self, engine: &Engine, keeper: &Keeper, rule: &Rule) {
        let now = Timestamp::now();
        let (phase, window) = (rule.calendar.phase(now), rule.calendar.window(now).unwrap_or_default());
        // Rows that are published at the opening have staged values, and are not missing.
        let missing = self.no_such_row.saturating_sub(if phase == Phase::Lead { self.to_be_published } else { 0 });
        let (share, is_timed, is_leader) = (
            missing as f64 / self.keys.max(1) as f64,
            rule.cache.is_timed() && phase != Phase::Open,
            engine.is_leader(),
        );
        // Closing values are staged while the window is open, and are not what is asked about.
        self.unstaged = if is_timed && is_leader { self.unstaged } else { 0 };
        let outlasts =
            |at: Option<Timestamp>| at.zip(self.earliest_row).is_none_or(|(at, earliest)| earliest >= time::steady(at));
        let warms_at =
            window.from.map(|from| text::relative(time::shift(from, -rule.calendar.lead))).unwrap_or_default();
        let hold = keeper.guard.lock().hold.clone();
        let reasons = [
            (phase == Phase::Ended, "the rule has ended".to_owned()),
            (self.keys == 0, "the list is empty".to_owned()),
            (
                self.absent > 0,
                format!("{} absent", count(self.absent, "key"))
                    + &if phase == Phase::Waiting { format!("; warming starts {warms_at}") } else { String::new() },
            ),
            (self.failed > 0, format!("{} foreign or impossible to build", count(self.failed, "key"))),
            (self.differing > 0, format!("{} different from the source", count(self.differing, "key"))),
            (
                share > rule.max_missing,
                format!(
                    "{} of the ids have no row, and max_missing is {}. This usually means the wrong column",
                    percent(share),
                    percent(rule.max_missing)
                ),
            ),
            (self.unstaged > 0, format!("staging is unfinished: {} to go", count(self.unstaged, "key"))),
            (is_timed && phase == Phase::Waiting && engine.is_daemon(), format!("staging starts {warms_at}")),
            (
                is_timed && !engine.is_daemon(),
                "no daemon is running to stage the opening values and switch them in".into(),
            ),
            (rule.hold && !outlasts(window.until), "some TTLs do not outlast the window yet".into()),
            (
                (!engine.is_daemon() || phase == Phase::Waiting) && !outlasts(window.from),
                "some keys expire before the window opens, and nothing is renewing them".into(),
            ),
            (engine.vitals.lock().share.is_some(), "Redis is full, and the coldest keys are being let go".into()),
            (
                engine.pauses().rules.contains(&rule.name) || keeper.station.is_paused(),
                "the rule or its source is paused".into(),
            ),
            (hold.is_some(), hold.map(|hold| format!("the cache is held: {}", hold.reason)).unwrap_or_default()),
        ];
        self.reasons = reasons.into_iter().filter(|(applies, _)| *applies).map(|(_, reason)| reason).collect();
        self.ready = self.reasons.is_empty();
        self.is_hopeless = phase == Phase::Ended
            || (self.absent + self.unstaged == 0 && (share > rule.max_missing || self.failed > 0));
        self.notes = engine
            .raised()
            .into_iter()
            .filter(|trouble| ["standby", "reload"].contains(&trouble.topic.as_str()))
            .map(|trouble| trouble.to_string())
            .collect();
        self.notes.extend(keeper.failure().map(|failure| format!("{failure}.")));
        self.notes.extend((!engine.is_daemon()).then(|| "No daemon is running, so nothing renews these keys.".into()));
        self.notes.extend(
            (engine.is_daemon() && !is_leader && is_timed)
                .then(|| "This is a standby. Only the leader knows whether staging has finished.".into()),
        );
    }
}

impl fmt::Display for Readiness {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}: {}", self.rule, if self.ready { "READY" } else { "NOT READY" })?;
        self.reasons.iter().try_for_each(|reason| writeln!(f, "  - {reason}"))?;
        let [warm, missing, absent, failed] = [self.warm, self.no_such_row, self.absent, self.failed].map(number);
        writeln!(
            f,
            "{}: {warm} warm, {missing} no such row, {absent} absent, {failed} failed.",
            count(self.keys, "key")
        )?;
        self.earliest_expiry
            .iter()
            .try_for_each(|&at| writeln!(f, "The earliest expiry is {}.", text::relative(at)))?;
        self.notes.iter().try_for_each(|note| writeln!(f, "Note: {note}"))?;
        if !self.exceptions.is_empty() {
            writeln!(f)?;
            let row = |exception: &Exception| {
                vec![
                    exception.key.clone(),
                    exception.state.name().into(),
                    exception.line.to_string(),
                    exception.detail.clone(),
                ]
            };
            text::table(f, &["key", "state", ">line", ""], self.exceptions.iter().take(SHOWN).map(row))?;
        }
        match (self.keys - self.warm).saturating_sub(SHOWN as u64) {
            0 => Ok(()),
            more => writeln!(f, "and {} more; --csv FILE lists them all.", number(more)),
        }
    }
}
