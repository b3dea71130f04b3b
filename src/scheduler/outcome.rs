//! What a pass learnt about each key, and what follows from it.

use std::num::NonZeroU64;

use super::entry::{Flag, Status};
use super::{Agenda, Batch, Item, Lane, Seen, Staged, margin};
use crate::cache::Expiry;
use crate::time::{Millis, SECOND};

#[derive(Debug, Clone, PartialEq)]
pub enum Outcome {
    /// Redis holds what the source held.
    Confirmed(Confirmed),
    /// The source has no row, and Redis no key.
    NoRow {
        read_at: Millis,
    },
    Foreign {
        reason: String,
        seen: Seen,
        read_at: Millis,
    },
    /// `is_outdated` says that the row has changed, so that a value confirmed earlier must not be kept.
    Failed {
        reason: String,
        is_outdated: bool,
    },
    Again(Setback),
    /// The value for the next edge, or None if the key cannot be switched.
    Staged(Option<Box<Staged>>),
    /// Nothing was learnt and nothing written.
    Deferred,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Confirmed {
    pub digest: NonZeroU64,
    pub version: u32,
    pub is_marker: bool,
    pub read_at: Millis,
    pub seen: Seen,
    pub change: Change,
    /// How many writes Redis will have told the trackers of.
    pub writes: u8,
    /// keepwarm's own fenced write renewed the same data: from this stamp, to this expiry and these stored bytes.
    pub carried: Option<(i64, Expiry, Option<[u8; 20]>)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Change {
    None,
    /// The same value, whose expiry someone else moved during the pass.
    Moved,
    Filled,
    Replaced,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Setback {
    /// The application wrote or deleted the key during the pass.
    Changed,
    ExpiryMoved,
    /// A provisional value was written, and the confirming read did not follow.
    Unconfirmed,
    /// The application holds its rebuild mutex.
    Locked,
    /// The key's node did not answer.
    Unreachable,
    Full,
}

impl Setback {
    pub fn describe(self) -> &'static str {
        match self {
            Self::Changed | Self::ExpiryMoved => "the application keeps changing it",
            Self::Unconfirmed => "its value could not be confirmed",
            Self::Locked => "its rebuild lock is held",
            Self::Unreachable => "its Redis node does not answer",
            Self::Full => "Redis is out of memory",
        }
    }
}

impl Agenda {
    /// Takes a batch back, with an outcome for each of its items.
    pub fn finish(&mut self, batch: Batch, outcomes: Vec<Outcome>, now: Millis) {
        assert_eq!(batch.items.len(), outcomes.len(), "a key without an outcome would stay in flight for ever");
        for (item, outcome) in batch.items.iter().zip(outcomes) {
            let entry = &mut self.table[item.slot];
            entry.set(Flag::InFlight, false);
            entry.epoch = entry.epoch.wrapping_add(1);
            if !matches!(outcome, Outcome::Deferred | Outcome::Staged(_)) {
                entry.set(Flag::BackingOff, false);
            }
            if entry.is(Flag::Awaited) {
                self.report_to_errands(item.slot, batch.serial, &outcome);
            }
            self.learn(item, batch.lane, outcome, now);
            let entry = &mut self.table[item.slot];
            // A reader that joined this pass has asked for none of its own.
            if entry.is(Flag::Awaited) && entry.owed.is_none() {
                entry.owe(Lane::Asked, now);
            }
            if entry.echoes < 0 {
                self.distrust(item.slot);
            }
            self.replan(item.slot, now);
        }
    }

    fn learn(&mut self, item: &Item, lane: Lane, outcome: Outcome, now: Millis) {
        let slot = item.slot;
        // A retry is no more urgent than the first try, or a backlog of them would starve the renewals.
        let again = item.owed.unwrap_or(lane).min(Lane::Renew);
        let entry = &mut self.table[slot];
        match outcome {
            Outcome::Deferred => item.owed.into_iter().for_each(|owed| entry.owe(owed, now)),
            Outcome::Staged(staged) => self.stage(slot, staged.map(|staged| *staged)),
            Outcome::Confirmed(confirmed) => self.confirm(item, lane, &confirmed, now),
            Outcome::NoRow { read_at } => {
                self.notes.remove(&slot);
                self.unconfirm(slot, Status::NoRow, Seen::ABSENT);
                (self.table[slot].read_at, self.table[slot].churn) = (read_at, 0);
            }
            Outcome::Foreign { reason, seen, read_at } => {
                self.note(slot, &reason);
                self.unconfirm(slot, Status::Foreign, seen);
                self.table[slot].read_at = read_at;
            }
            Outcome::Failed { reason, is_outdated } => {
                entry.churn = entry.churn.max(3);
                let wait = entry.back_off(0, self.timing.period(true, None).min(self.timing.period(false, None)));
                entry.wait_for(again.max(Lane::Reread), now + wait);
                (entry.status, entry.digest) = (Status::Failed, entry.digest.filter(|_| !is_outdated));
                self.note(slot, &reason);
            }
            Outcome::Again(setback) => {
                let is_conflict = matches!(setback, Setback::Changed | Setback::ExpiryMoved);
                let wait = entry.back_off(if is_conflict { 3 } else { 0 }, SECOND);
                entry.wait_for(if is_conflict { again.min(Lane::Overdue) } else { again }, now + wait);
                if setback == Setback::ExpiryMoved && entry.churn >= 2 {
                    entry.set(Flag::Sliding, true);
                }
                if is_conflict {
                    entry.set(Flag::Disturbed, true);
                }
                if setback != Setback::Unreachable {
                    // A look will tell what Redis holds. If that is still the confirmed value, it may be kept alive until
                    // the next try, since it may be keepwarm's own extension that moved the expiry.
                    (entry.status, entry.version) =
                        (if entry.is_present() { Status::Unconfirmed } else { Status::Absent }, 0);
                    self.unstage(slot);
                    self.touch(slot);
                }
                if !is_conflict {
                    self.note(slot, setback.describe());
                }
            }
        }
    }

    fn confirm(&mut self, item: &Item, lane: Lane, confirmed: &Confirmed, now: Millis) {
        let slot = item.slot;
        let was_lost = confirmed.change == Change::Filled && self.table[slot].is_present();
        if was_lost {
            self.count_loss(slot, confirmed.read_at);
        }
        if !self.notes.is_empty() {
            self.notes.remove(&slot);
        }
        if now - confirmed.read_at > margin(self.timing.life(confirmed.is_marker)) / 8 {
            self.slow.insert(slot, now - confirmed.read_at);
        } else if !self.slow.is_empty() {
            self.slow.remove(&slot);
        }
        self.carry_staged(slot, confirmed.change, confirmed.carried);
        let fresh_since = self.terms(slot).fresh_since;
        let entry = &mut self.table[slot];
        let was_disturbed = entry.take(Flag::Disturbed);
        if item.owed.is_none() || entry.digest != Some(confirmed.digest) {
            entry.set(Flag::Rechecked, false);
        }
        if confirmed.read_at >= fresh_since {
            entry.set(Flag::Switched, false);
        }
        entry.set(Flag::Marker, confirmed.is_marker);
        entry.set(Flag::Sliding, false);
        // The row for the next edge may have been corrected, so a staged value is never older than a current one.
        entry.set(Flag::Restage, true);
        (entry.status, entry.digest, entry.version, entry.read_at) =
            (Status::Confirmed, Some(confirmed.digest), confirmed.version, confirmed.read_at);
        (entry.stamp, entry.expires) = (confirmed.seen.stamp, confirmed.seen.expires);
        entry.echoes = entry.echoes.saturating_add_unsigned(confirmed.writes);

        // The application may have deleted or written before it committed, so the read is repeated once it has.
        // A row that changes at every read would otherwise be read at that pace for ever.
        let settles = match confirmed.change {
            Change::None => false,
            Change::Moved => !entry.is(Flag::Rechecked),
            Change::Filled => was_disturbed,
            Change::Replaced => was_disturbed || entry.churn < 3,
        };
        match confirmed.change {
            Change::None => entry.churn = 0,
            Change::Moved => entry.set(Flag::Rechecked, true),
            Change::Filled => {}
            Change::Replaced => entry.churn = entry.churn.saturating_add(1).min(4),
        }
        if settles {
            entry.owe(if lane == Lane::Asked { Lane::Overdue } else { Lane::Renew }, now + self.timing.settle);
        }
        if confirmed.change == Change::Replaced {
            self.members.count(&self.table[slot], |tally| tally.changed += 1);
        }
        self.unsaved.confirmed.push(slot);
    }

    pub(super) fn unconfirm(&mut self, slot: super::Slot, status: Status, seen: Seen) {
        self.unstage(slot);
        let entry = &mut self.table[slot];
        entry.set(Flag::Marker, false);
        (entry.status, entry.digest, entry.version, entry.stamp, entry.expires) =
            (status, None, 0, seen.stamp, seen.expires);
    }
}
