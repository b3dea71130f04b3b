//! The state of each of a rule's keys, as Redis and, where need be, the source show it.

use anyhow::Result;
use jiff::Timestamp;

use super::{Exception, KeyState, REMEMBERED, Readiness};
use crate::engine::Engine;
use crate::key::{self, Id};
use crate::refresh::{Keeper, Presence, Reader, Verdict};
use crate::scheduler::Status;
use crate::time::{self, Millis};
use crate::whitelist::IdList;

impl Readiness {
    pub(super) async fn read_back(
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
}
