//! `keepwarm ready`

use std::fmt;
use std::path::PathBuf;

use anyhow::Result;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::text::{self, count, number, percent};
use super::{Answer, Reporter, ids_of};
use crate::calendar::Phase;
use crate::config::Rule;
use crate::engine::Engine;
use crate::key::{self, Id};
use crate::refresh::{Keeper, Presence, Reader, Verdict};
use crate::scheduler::Status;
use crate::time::{self, Millis, NEVER, SECOND};
use crate::whitelist::IdList;

const SHOWN: usize = 10;
/// Exceptions of each kind that are remembered, unless all are to be written to a file.
const REMEMBERED: u64 = 1000;

#[derive(Debug, clap::Args, Serialize, Deserialize)]
pub struct Ready {
    /// The rule
    rule: String,
    /// Wait until it is ready, or for at most this long
    #[arg(long, value_name = "DURATION", num_args = 0..=1, require_equals = true, default_missing_value = "365d", value_parser = time::parse)]
    wait: Option<Millis>,
    /// Also read every key from the source, within the budget, and list those that differ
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
        // The earliest expiry of a row, and of any key.
        let (mut earliest, mut start) = ((NEVER, NEVER), 0);
        while start < list.len() {
            let end = list.len().min(start + keeper.most_keys());
            readiness.read_back(engine, keeper, &list, start..end, verify, &mut earliest).await?;
            if verify || self.wait.is_none() {
                reporter.report(if verify { "verifying" } else { "reading back" }, end as u64, list.len() as u64);
            }
            start = end;
        }
        readiness.earliest_expiry = (earliest.1 < NEVER).then(|| time::wall(earliest.1));
        readiness.judge(engine, keeper, rule, earliest.0);
        Ok(readiness)
    }
}

impl Readiness {
    async fn read_back(
        &mut self,
        engine: &Engine,
        keeper: &Keeper,
        list: &IdList,
        range: std::ops::Range<usize>,
        verify: bool,
        earliest: &mut (Millis, Millis),
    ) -> Result<()> {
        let ids: Vec<Id> = range.clone().map(|index| list.get(index).into()).collect();
        let (mut states, now) = (Vec::with_capacity(ids.len()), time::now());
        let judge = |id: &Id, presence: Presence, expires: Millis, _: &[u8]| {
            let report = keeper.agenda().report(id, now);
            let (status, note) = report
                .as_ref()
                .map(|report| (report.status, report.note.clone().unwrap_or_default()))
                .unwrap_or_default();
            self.unstaged += u64::from(report.as_ref().is_some_and(|report| report.is_unstaged));
            self.to_be_published +=
                u64::from(presence == Presence::Marker && report.is_some_and(|report| report.has_staged_row));
            match presence {
                Presence::Row => *earliest = (earliest.0.min(expires), earliest.1.min(expires)),
                Presence::Marker => earliest.1 = earliest.1.min(expires),
                _ => {}
            }
            states.push(match presence {
                Presence::Foreign(reason) => (KeyState::Foreign, reason),
                _ if status == Status::Failed => (KeyState::Failed, note),
                Presence::Row if expires > now => (KeyState::Warm, String::new()),
                Presence::Row => (KeyState::Absent, "its logical expiry has passed".into()),
                Presence::Marker => (KeyState::NoSuchRow, String::new()),
                Presence::Absent if status == Status::NoRow => (KeyState::NoSuchRow, String::new()),
                Presence::Absent => (KeyState::Absent, note),
                Presence::Provisional => (KeyState::Absent, "filled, and not confirmed yet".into()),
                Presence::Unreachable => (KeyState::Absent, "its Redis node does not answer".into()),
            });
        };
        keeper.presence(&ids, judge).await?;

        // With no marker and no leader to ask, only the source can tell an absent key from a missing row.
        let needs_source = |state: KeyState| {
            verify || (state == KeyState::Absent && keeper.cache.style.marker.is_none() && !engine.is_leader())
        };
        let mut doubtful: Vec<usize> = (0..ids.len()).filter(|&index| needs_source(states[index].0)).collect();
        // A row that changes between the two reads is no fault, so a difference must show twice.
        for is_last in [false, true] {
            let asked: Vec<Id> = doubtful.iter().map(|&index| ids[index].clone()).collect();
            let findings = keeper.inspect(&mut Reader::new(&keeper.station), &asked, Timestamp::now()).await?;
            for (index, finding) in std::mem::take(&mut doubtful).into_iter().zip(findings) {
                match finding.verdict {
                    Verdict::Absent if !finding.has_row && finding.value.is_none() => {
                        states[index] = (KeyState::NoSuchRow, String::new())
                    }
                    Verdict::Failed(reason) => states[index] = (KeyState::Failed, reason),
                    Verdict::Differs(_) if !is_last => doubtful.push(index),
                    Verdict::Differs(differences) => {
                        let field = |difference: &crate::value::Difference| {
                            format!("{} {}", difference.field, difference.kind).trim().to_owned()
                        };
                        states[index] =
                            (KeyState::Differs, differences.iter().take(5).map(field).collect::<Vec<_>>().join(", "));
                    }
                    _ => {}
                }
            }
        }

        for ((index, id), (state, detail)) in range.zip(&ids).zip(states) {
            self.keys += 1;
            let count = match state {
                KeyState::Warm => &mut self.warm,
                KeyState::NoSuchRow => &mut self.no_such_row,
                KeyState::Absent => &mut self.absent,
                KeyState::Differs => &mut self.differing,
                KeyState::Failed | KeyState::Foreign => &mut self.failed,
            };
            *count += 1;
            if state != KeyState::Warm && (self.lists_all || *count <= REMEMBERED) {
                self.exceptions.push(Exception {
                    key: keeper.cache.key.render(id),
                    id: key::show(id),
                    line: list.line(index),
                    state,
                    detail,
                });
            }
        }
        Ok(())
    }

    fn judge(&mut self, engine: &Engine, keeper: &Keeper, rule: &Rule, earliest_row: Millis) {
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
        let outlasts = |at: Option<Timestamp>| at.is_none_or(|at| earliest_row >= time::steady(at));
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
