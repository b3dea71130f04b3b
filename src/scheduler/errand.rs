//! Reads that someone waits for: `warm`, `refresh` and read-through.

use serde::{Deserialize, Serialize};

use super::entry::Flag;
use super::{Agenda, Change, Lane, Outcome, Setback, Slot};
use crate::key::Id;
use crate::time::Millis;

const EXAMPLES: usize = 20;
/// Setbacks in a row after which the one who waits is told. That is about ten seconds.
const PATIENCE: u8 = 14;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ErrandId(u64);

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    pub keys: u64,
    pub filled: u64,
    pub replaced: u64,
    pub unchanged: u64,
    /// Keys without a row, whether or not a marker stands for it.
    pub missing: u64,
    pub foreign: u64,
    pub failed: u64,
    /// Some of the foreign and failed keys, with the reason.
    pub examples: Vec<(Id, String)>,
}

impl Progress {
    pub fn done(&self) -> u64 {
        self.filled + self.replaced + self.unchanged + self.missing + self.foreign + self.failed
    }
}

pub struct Errand {
    id: ErrandId,
    /// Batches up to this one were taken before the errand began.
    after: u64,
    /// A bit for each slot from `first` on that is still to be read.
    pending: Vec<u64>,
    first: Slot,
    progress: Progress,
}

impl Errand {
    fn bit(&mut self, slot: Slot) -> Option<(&mut u64, u64)> {
        let offset = slot.checked_sub(self.first)? as usize;
        Some((self.pending.get_mut(offset / 64)?, 1 << (offset % 64)))
    }

    fn awaits(&mut self, slot: Slot) -> bool {
        self.bit(slot).is_some_and(|(word, bit)| *word & bit != 0)
    }
}

impl Agenda {
    /// Has each id read, whether or not a rule keeps it. With `afresh`, a read that is under way does not count.
    pub fn begin_errand<'a>(
        &mut self,
        ids: impl Iterator<Item = &'a str>,
        lane: Lane,
        afresh: bool,
        now: Millis,
    ) -> ErrandId {
        let mut last = Slot::MAX;
        let find = |id| {
            last = self.table.find_or_add(last, id);
            last
        };
        let slots: Vec<Slot> = ids.map(find).collect();
        let (first, last) = (slots.iter().copied().min().unwrap_or(0), slots.iter().copied().max().unwrap_or(0));
        self.serial += 1;
        let (id, pending) = (ErrandId(self.serial), vec![0; (last - first) as usize / 64 + 1]);
        let mut errand =
            Errand { id, after: if afresh { self.serial } else { 0 }, pending, first, progress: Progress::default() };
        for (rank, slot) in (0..).zip(slots) {
            let Some((word, bit)) = errand.bit(slot).filter(|(word, bit)| **word & bit == 0) else { continue };
            *word |= bit;
            errand.progress.keys += 1;
            let is_guest = !self.is_member(&self.table[slot]);
            let entry = &mut self.table[slot];
            entry.set(Flag::Awaited, true);
            entry.rank = if is_guest { rank } else { entry.rank };
            if afresh || !entry.is(Flag::InFlight) {
                entry.owe(lane, now);
            }
            if afresh && !self.errands_only {
                self.withdraw_staged(slot);
            }
            self.replan(slot, now);
        }
        self.errands.push(errand);
        id
    }

    pub fn progress(&self, id: ErrandId) -> Progress {
        self.errands.iter().find(|errand| errand.id == id).map(|errand| errand.progress.clone()).unwrap_or_default()
    }

    /// Ends an errand, finished or not.
    pub fn end_errand(&mut self, id: ErrandId, now: Millis) {
        let Some(index) = self.errands.iter().position(|errand| errand.id == id) else { return };
        let errand = self.errands.swap_remove(index);
        for (first, &word) in (errand.first..).step_by(64).zip(&errand.pending).filter(|(_, word)| **word != 0) {
            for slot in (0..64).filter(|bit| word >> bit & 1 == 1).map(|bit| first + bit) {
                let is_awaited = self.errands.iter_mut().any(|other| other.awaits(slot));
                let entry = &mut self.table[slot];
                entry.set(Flag::Awaited, is_awaited);
                if !is_awaited && !entry.is(Flag::BackingOff) {
                    entry.owed.take_if(|lane| *lane == Lane::Reread);
                }
                self.replan(slot, now);
            }
        }
    }

    pub(super) fn report_to_errands(&mut self, slot: Slot, serial: u64, outcome: &Outcome) {
        let mut is_awaited = false;
        for errand in &mut self.errands {
            if !errand.awaits(slot) {
                continue;
            }
            let progress = &mut errand.progress;
            let (count, reason) = match outcome {
                _ if serial < errand.after => (None, None),
                Outcome::Confirmed(confirmed) if confirmed.is_marker => (Some(&mut progress.missing), None),
                Outcome::Confirmed(confirmed) => match confirmed.change {
                    Change::Filled => (Some(&mut progress.filled), None),
                    Change::Replaced => (Some(&mut progress.replaced), None),
                    Change::None | Change::Moved => (Some(&mut progress.unchanged), None),
                },
                Outcome::NoRow { .. } => (Some(&mut progress.missing), None),
                Outcome::Foreign { reason, .. } => (Some(&mut progress.foreign), Some(reason.as_str())),
                Outcome::Failed { reason, .. } => (Some(&mut progress.failed), Some(reason.as_str())),
                Outcome::Again(setback) if *setback == Setback::Full || self.table[slot].churn >= PATIENCE => {
                    (Some(&mut progress.failed), Some(setback.describe()))
                }
                Outcome::Again(_) | Outcome::Staged(_) | Outcome::Deferred => (None, None),
            };
            let Some(count) = count else {
                is_awaited = true;
                continue;
            };
            *count += 1;
            if let Some(reason) = reason.filter(|_| progress.examples.len() < EXAMPLES) {
                progress.examples.push((self.table.id(slot).into(), reason.to_owned()));
            }
            errand.bit(slot).into_iter().for_each(|(word, bit)| *word &= !bit);
        }
        self.table[slot].set(Flag::Awaited, is_awaited);
    }
}
