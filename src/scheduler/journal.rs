//! What must survive a restart: which values were confirmed and when, and the staged ones.

use std::num::NonZeroU64;

use super::entry::Flag;
use super::{Agenda, Lane, Slot, Staged, table};
use crate::cache::Expiry;
use crate::time::Millis;

/// Keys are named by the hash of their id.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Confirmation {
    pub key: u64,
    pub digest: NonZeroU64,
    pub read_at: Millis,
    pub version: u32,
    pub is_marker: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum StageRecord {
    Put { key: u64, staged: Staged },
    Carry { key: u64, sha: [u8; 20], expiry: Expiry },
    Drop { key: u64 },
}

/// Records to append to the stored ones.
#[derive(Debug)]
pub struct Journal<T> {
    /// They, and those to follow, replace the stored ones.
    pub starts_afresh: bool,
    pub has_more: bool,
    pub records: Vec<T>,
}

/// A full copy is handed over in pieces of this many, so that it never doubles the agenda's memory.
const PIECE: usize = 30_000;

#[derive(Default)]
pub struct Unsaved {
    pub confirmed: Vec<Slot>,
    pub staged: Vec<StageRecord>,
    /// How many confirmations and stage records are stored.
    stored: (usize, usize),
    /// The next slot of a full copy that is under way.
    copying: Option<Slot>,
    /// The last journal had more, so the next belongs to the same transaction.
    is_appending: bool,
    /// What is stored cannot be built upon.
    is_broken: (bool, bool),
}

impl Agenda {
    /// Has the next journals start afresh, as after a failure to store one.
    pub fn resave(&mut self) {
        (self.unsaved.is_broken, self.unsaved.copying, self.unsaved.is_appending) = ((true, true), None, false);
    }

    pub fn confirmations(&self, slots: impl Iterator<Item = Slot>) -> Vec<Confirmation> {
        let confirmation = |slot: Slot| {
            let entry = &self.table[slot];
            let (key, is_marker) = (table::hash(self.table.id(slot)), entry.is(Flag::Marker));
            Some(Confirmation { key, digest: entry.digest?, read_at: entry.read_at, version: entry.version, is_marker })
        };
        slots.filter_map(confirmation).collect()
    }

    /// The new confirmations or, once the stored ones are mostly outdated, all of them.
    pub fn take_confirmations(&mut self) -> Journal<Confirmation> {
        let unsaved = &mut self.unsaved;
        let is_outdated = unsaved.stored.0 + unsaved.confirmed.len() > 3 * self.table.len() + 1000;
        let starts_afresh = !unsaved.is_appending && (std::mem::take(&mut unsaved.is_broken.0) || is_outdated);
        if starts_afresh {
            (unsaved.copying, unsaved.stored.0, unsaved.confirmed) = (Some(0), 0, Vec::new());
        }
        let slots: Vec<Slot> = match unsaved.copying {
            Some(start) => {
                let end = self.table.end().min(start + PIECE as Slot);
                unsaved.copying = (end < self.table.end()).then_some(end);
                (start..end).collect()
            }
            None => unsaved.confirmed.drain(..unsaved.confirmed.len().min(PIECE)).collect(),
        };
        let has_more = unsaved.copying.is_some() || slots.len() == PIECE;
        unsaved.is_appending = has_more;
        let records = self.confirmations(slots.into_iter());
        self.unsaved.stored.0 += records.len();
        Journal { starts_afresh, has_more, records }
    }

    pub fn take_stage_records(&mut self) -> Journal<StageRecord> {
        let mut records = std::mem::take(&mut self.unsaved.staged);
        // Values that are being switched in stay stored, so that a restart can finish the switch.
        let is_outdated = self.unsaved.stored.1 + records.len() > 20 * self.staged.len() && self.switches.is_empty();
        let starts_afresh = std::mem::take(&mut self.unsaved.is_broken.1) || is_outdated;
        if starts_afresh {
            records = self
                .staged
                .iter()
                .map(|(&slot, staged)| StageRecord::Put {
                    key: table::hash(self.table.id(slot)),
                    staged: staged.clone(),
                })
                .collect();
        }
        self.unsaved.stored.1 = records.len() + if starts_afresh { 0 } else { self.unsaved.stored.1 };
        Journal { starts_afresh, has_more: false, records }
    }

    /// Takes stored confirmations, oldest first. If the cache's settings have changed since, its values are known to be
    /// keepwarm's own, but must be built again.
    pub fn restore_confirmations(
        &mut self,
        records: impl Iterator<Item = Confirmation>,
        is_outdated: bool,
        now: Millis,
    ) {
        let mut last = Slot::MAX;
        for record in records {
            self.unsaved.stored.0 += 1;
            let Some(slot) = self.table.find_hash(last, record.key) else { continue };
            last = slot;
            let entry = &mut self.table[slot];
            entry.set(Flag::Marker, record.is_marker);
            (entry.digest, entry.read_at, entry.version) =
                (Some(record.digest), record.read_at.min(now), if is_outdated { 0 } else { record.version });
            (entry.owed, entry.owed_at) = (is_outdated.then_some(Lane::Reread), now);
        }
    }

    pub fn restore_staged(&mut self, records: impl Iterator<Item = StageRecord>) {
        for record in records {
            self.unsaved.stored.1 += 1;
            let (StageRecord::Put { key, .. } | StageRecord::Carry { key, .. } | StageRecord::Drop { key }) = record;
            let Some(slot) = self.table.find_hash(Slot::MAX, key) else { continue };
            match (record, self.staged.get_mut(&slot)) {
                (StageRecord::Put { staged, .. }, _) => drop(self.staged.insert(slot, staged)),
                (StageRecord::Carry { sha, expiry, .. }, Some(staged)) => (staged.sha, staged.expiry) = (sha, expiry),
                _ => drop(self.staged.remove(&slot)),
            }
            let is_staged = self.staged.contains_key(&slot);
            self.table[slot].set(Flag::Staged, is_staged);
        }
    }
}
