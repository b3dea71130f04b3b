//! What is due, and in which order. There is no I/O and no clock here: `now` comes in, and batches and the next
//! deadline go out.
//!
//! An [`Agenda`] holds one cache's keys. Every event changes what is known about a key and then calls
//! [`Agenda::replan`], the one place that turns that knowledge into a lane and a timer.

mod batch;
mod census;
mod entry;
mod errand;
mod journal;
mod look;
mod members;
mod outcome;
mod prospect;
mod queue;
mod rescue;
mod staging;
mod table;
mod terms;
mod timing;

use std::collections::VecDeque;
use std::sync::Arc;

use hashbrown::HashMap;

use crate::time::{Millis, NEVER, SECOND};
pub use batch::{Batch, Item};
pub use census::{Census, Counts, KeyReport};
pub use entry::Status;
pub use errand::{ErrandId, Progress};
pub use journal::{Confirmation, Journal, StageRecord};
pub use look::{Probe, Seen};
pub use members::{Membership, Tally};
pub use outcome::{Change, Confirmed, Outcome, Setback};
pub use queue::Lane;
use queue::{Lanes, Wheel};
pub use rescue::Rescued;
pub use staging::{Next, Staged};
use table::{Slot, Table};
pub use terms::Terms;
pub use timing::{Phase, Timing, margin};

pub struct Agenda {
    timing: Timing,
    table: Table,
    members: members::Members,
    wheel: Wheel,
    lanes: Lanes,
    /// Lanes are ordered by 32-bit numbers, so times there count from here.
    origin: Millis,
    /// A one-shot command or a standby reads only what is asked for.
    errands_only: bool,
    /// Keys from this rank on are let go, because Redis is full.
    ceiling: u32,
    /// Numbers the batches.
    serial: u64,
    errands: Vec<errand::Errand>,
    looks: look::Looks,
    rescues: Vec<Slot>,
    staged: HashMap<Slot, Staged>,
    /// Staged values whose edge has passed, and their order.
    switching: HashMap<Slot, Staged>,
    switches: VecDeque<Slot>,
    unsaved: journal::Unsaved,
    /// Why a key is foreign or has failed.
    notes: HashMap<Slot, Arc<str>>,
    /// How long the last pass took, for the few keys where that eats into the margin.
    slow: HashMap<Slot, Millis>,
}

impl Agenda {
    pub fn new(timing: Timing, now: Millis) -> Self {
        let (table, members, wheel, lanes, errands, looks, rescues, staged, switches, unsaved, notes, slow) =
            Default::default();
        let origin = now - 1_000_000 * SECOND;
        Self {
            timing,
            table,
            members,
            wheel,
            lanes,
            origin,
            errands_only: true,
            ceiling: u32::MAX,
            serial: 0,
            errands,
            looks,
            rescues,
            staged,
            switching: HashMap::new(),
            switches,
            unsaved,
            notes,
            slow,
        }
    }

    /// Starts or stops keeping keys unasked. What was known of Redis before a start is checked again.
    pub fn set_keeping(&mut self, keeping: bool, now: Millis) {
        if self.errands_only == keeping {
            self.errands_only = !keeping;
            self.survey();
            if keeping {
                self.sort_staged(true, now);
            }
            self.replan_all(now);
        }
    }

    /// Keeps only the hottest `share` of the listed keys, and none that is sampled unless that is all of them.
    pub fn set_share(&mut self, share: f64, now: Millis) {
        let ceiling = if share >= 1.0 { u32::MAX } else { (self.members.longest_list() as f64 * share).ceil() as u32 };
        if std::mem::replace(&mut self.ceiling, ceiling) != ceiling {
            self.replan_all(now);
        }
    }

    /// Fires the timers that are due, and says when the next one is.
    pub fn tick(&mut self, now: Millis) -> Millis {
        while let Some((at, slots)) = self.wheel.pop_due(now) {
            for slot in slots {
                if self.table[slot].armed == at as u32 {
                    self.table[slot].armed = 0;
                    self.replan(slot, now);
                }
            }
        }
        self.wheel.next().unwrap_or(NEVER)
    }

    fn replan_all(&mut self, now: Millis) {
        (0..self.table.end()).for_each(|slot| self.replan(slot, now));
    }

    fn note(&mut self, slot: Slot, note: &str) {
        // Enough to explain any one key in a mass failure, without a copy of the message for each of millions.
        if self.notes.len() < 100_000 || self.notes.contains_key(&slot) {
            self.notes.insert(slot, note.into());
        }
    }
}

#[cfg(test)]
mod tests;
