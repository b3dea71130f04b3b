//! The state of each of a rule's keys, as Redis and, where need be, the source show it.

use std::ops::Range;

use anyhow::Result;
use jiff::Timestamp;

use super::{Exception, KeyState, REMEMBERED, Readiness};
use crate::engine::Engine;
use crate::key::{self, Id};
use crate::refresh::{Keeper, Presence, Reader, Verdict};
use crate::scheduler::Status;
use crate::time::{self, Millis};
use crate::value::Difference;
use crate::whitelist::IdList;

/// A key's state, and the details.
type Judgement = (KeyState, String);

impl Readiness {
    /// Adds a stretch of the list.
    pub(super) async fn read_back(
        &mut self,
        engine: &Engine,
        keeper: &Keeper,
        list: &IdList,
        range: Range<usize>,
        verify: bool,
    ) -> Result<()> {
        let ids: Vec<Id> = range.clone().map(|index| list.get(index).into()).collect();
        let (mut states, now) = (Vec::with_capacity(ids.len()), time::now());
        keeper
            .presence(&ids, |id, presence, expires, _| {
                states.push(self.by_presence(keeper, id, presence, expires, now))
            })
            .await?;
        // With no marker and no leader to ask, only the source can tell an absent key from a missing row.
        let absence_is_unclear = keeper.cache.style.marker.is_none() && !engine.is_leader();
        let is_doubtful = |&index: &usize| verify || (absence_is_unclear && states[index].0 == KeyState::Absent);
        let doubtful = (0..ids.len()).filter(is_doubtful).collect();
        compare_with_source(keeper, &ids, doubtful, &mut states).await?;
        if verify {
            compare_staged(keeper, &ids, &mut states).await?;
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
                let (key, id, line) = (keeper.cache.key.render(id), key::show(id), list.line(index));
                self.exceptions.push(Exception { key, id, line, state, detail });
            }
        }
        Ok(())
    }

    fn by_presence(
        &mut self,
        keeper: &Keeper,
        id: &str,
        presence: Presence,
        expires: Millis,
        now: Millis,
    ) -> Judgement {
        let report = keeper.agenda().report(id, now).unwrap_or_default();
        self.unstaged += u64::from(report.is_unstaged);
        self.to_be_published += u64::from(presence == Presence::Marker && report.has_staged_row);
        let sooner = |known: Option<Millis>| Some(known.map_or(expires, |known| known.min(expires)));
        match presence {
            Presence::Row => self.earliest_row = sooner(self.earliest_row),
            Presence::Marker => self.earliest_marker = sooner(self.earliest_marker),
            _ => {}
        }
        match presence {
            Presence::Foreign(reason) => (KeyState::Foreign, reason),
            _ if report.status == Status::Failed => (KeyState::Failed, report.note.unwrap_or_default()),
            Presence::Row if expires > now => (KeyState::Warm, String::new()),
            Presence::Row => (KeyState::Absent, "its logical expiry has passed".into()),
            Presence::Marker => (KeyState::NoSuchRow, String::new()),
            Presence::Absent if report.status == Status::NoRow => (KeyState::NoSuchRow, String::new()),
            Presence::Absent => (KeyState::Absent, report.note.unwrap_or_default()),
            Presence::Provisional => (KeyState::Absent, "filled, and not confirmed yet".into()),
            Presence::Unreachable => (KeyState::Absent, "its Redis node does not answer".into()),
        }
    }
}

async fn compare_with_source(
    keeper: &Keeper,
    ids: &[Id],
    mut doubtful: Vec<usize>,
    states: &mut [Judgement],
) -> Result<()> {
    let field = |difference: &Difference| format!("{} {}", difference.field, difference.kind).trim().to_owned();
    // A row that changes between the two reads is no fault, so a difference must show twice.
    for is_last in [false, true] {
        let asked: Vec<Id> = doubtful.iter().map(|&index| ids[index].clone()).collect();
        let findings = keeper.inspect(&mut Reader::new(&keeper.station), &asked, Timestamp::now()).await?;
        for (index, finding) in std::mem::take(&mut doubtful).into_iter().zip(findings) {
            match finding.verdict {
                Verdict::Absent if finding.value.is_none() => states[index] = (KeyState::NoSuchRow, String::new()),
                Verdict::Failed(reason) => states[index] = (KeyState::Failed, reason),
                Verdict::Differs(_) if !is_last => doubtful.push(index),
                Verdict::Differs(differences) => {
                    let fields: Vec<String> = differences.iter().take(5).map(field).collect();
                    states[index] = (KeyState::Differs, fields.join(", "));
                }
                _ => {}
            }
        }
    }
    Ok(())
}

/// Under several rules, the keys may be staged for different edges.
async fn compare_staged(keeper: &Keeper, ids: &[Id], states: &mut [Judgement]) -> Result<()> {
    let edge_of = |index: usize| Some((keeper.agenda().report(&ids[index], time::now())?.staged_for?, index));
    let is_in_place = |&index: &usize| matches!(states[index].0, KeyState::Warm | KeyState::NoSuchRow);
    let mut staged: Vec<(Millis, usize)> = (0..ids.len()).filter(is_in_place).filter_map(edge_of).collect();
    staged.sort_unstable();
    for group in staged.chunk_by(|a, b| a.0 == b.0) {
        let asked: Vec<Id> = group.iter().map(|&(_, index)| ids[index].clone()).collect();
        let outdated =
            keeper.outdated_stagings(&mut Reader::new(&keeper.station), &asked, time::wall(group[0].0)).await?;
        for (&(_, index), _) in group.iter().zip(outdated).filter(|(_, is_outdated)| *is_outdated) {
            states[index] = (KeyState::Differs, "its staged value is outdated; `keepwarm warm` stages it again".into());
        }
    }
    Ok(())
}
