//! Values loaded ahead of a window's edge, each with the fence under which it may be switched in.

use std::num::NonZeroU64;

use bytes::Bytes;

use super::entry::{Flag, Status};
use super::look::is_another_stamp;
use super::{Agenda, Change, Item, Seen, Slot, StageRecord, table};
use crate::cache::Expiry;
use crate::time::Millis;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Staged {
    pub edge: Millis,
    /// The key as it was before the value was loaded, or as keepwarm has renewed it since.
    pub sha: [u8; 20],
    pub expiry: Expiry,
    pub next: Next,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Next {
    Same,
    Row(Bytes),
    Missing,
}

impl Agenda {
    pub(super) fn stage(&mut self, slot: Slot, staged: Option<Staged>) {
        let edge = self.terms(slot).edge;
        let staged = staged.filter(|staged| staged.edge == edge);
        let entry = &mut self.table[slot];
        entry.set(Flag::StageTried, true);
        entry.set(Flag::Restage, false);
        match staged {
            Some(staged) if self.staged.get(&slot) != Some(&staged) => {
                self.table[slot].set(Flag::Staged, true);
                self.unsaved
                    .staged
                    .push(StageRecord::Put { key: table::hash(self.table.id(slot)), staged: staged.clone() });
                self.staged.insert(slot, staged);
            }
            Some(_) => {}
            None => self.unstage(slot),
        }
    }

    /// What the key will be switched to at its next edge.
    pub fn staged(&self, id: &str) -> Option<&Next> {
        self.staged.get(&self.table.find(id)?).map(|staged| &staged.next)
    }

    /// What is staged is known or suspected to be outdated, and the key is not ready until it is staged again.
    pub(super) fn withdraw_staged(&mut self, slot: Slot) {
        self.unstage(slot);
        self.table[slot].set(Flag::StageTried, false);
    }

    pub(super) fn unstage(&mut self, slot: Slot) {
        if self.table[slot].take(Flag::Staged) {
            self.staged.remove(&slot);
            self.unsaved.staged.push(StageRecord::Drop { key: table::hash(self.table.id(slot)) });
        }
    }

    /// Whether a key that was seen with this expiry has a staged value whose fence would fail.
    pub(super) fn is_fence_broken(&self, slot: Slot, seen: Expiry) -> bool {
        self.staged.get(&slot).is_some_and(|staged| is_another_stamp(staged.expiry.stamp as u32, seen.stamp as u32))
            && !self.table[slot].is(Flag::Rescuing)
    }

    /// Only keepwarm's own fenced renewal of the very key that was staged moves the fence along, up to its switch.
    pub(super) fn carry_staged(
        &mut self,
        slot: Slot,
        change: Change,
        carried: Option<(i64, Expiry, Option<[u8; 20]>)>,
    ) {
        let values = match &self.table[slot] {
            entry if entry.is(Flag::Switching) => &mut self.switching,
            entry if entry.is(Flag::Staged) => &mut self.staged,
            _ => return,
        };
        match (values.get_mut(&slot), carried) {
            (Some(staged), Some((from, expiry, sha)))
                if change == Change::None && staged.expiry.stamp.abs_diff(from) <= 2 =>
            {
                if (from, None) != (expiry.stamp, sha) {
                    (staged.expiry, staged.sha) = (expiry, sha.unwrap_or(staged.sha));
                    self.unsaved.staged.push(StageRecord::Carry {
                        key: table::hash(self.table.id(slot)),
                        sha: staged.sha,
                        expiry,
                    });
                }
            }
            _ => self.unstage(slot),
        }
    }

    /// After the terms have changed: queues the values whose edge has just passed, and drops those for no edge.
    pub(super) fn sort_staged(&mut self, edges_changed: bool, now: Millis) {
        if self.errands_only {
            return;
        }
        for (slot, staged) in std::mem::take(&mut self.staged) {
            let terms = *self.terms(slot);
            let entry = &mut self.table[slot];
            entry.set(Flag::Staged, staged.edge == terms.edge);
            if staged.edge == terms.edge {
                self.staged.insert(slot, staged);
            } else if staged.edge == terms.last_edge
                && staged.edge <= now
                && entry.read_at < staged.edge
                && !terms.paused
            {
                entry.set(if staged.next == Next::Same { Flag::Switched } else { Flag::Switching }, true);
                if staged.next != Next::Same {
                    self.switches.push_back(slot);
                    self.switching.insert(slot, staged);
                }
            }
        }
        self.switches.make_contiguous().sort_by_cached_key(|slot| self.table[*slot].rank);
        for slot in (0..self.table.end()).filter(|_| edges_changed) {
            let entry = &mut self.table[slot];
            entry.set(Flag::StageTried, entry.is(Flag::Staged));
        }
    }

    pub fn is_switching(&self) -> bool {
        !self.switches.is_empty()
    }

    /// The next values to switch in, hottest first: at most `most` of them, and about `bytes`.
    pub fn take_switches(&mut self, most: usize, mut bytes: usize, now: Millis) -> Vec<(Item, Staged)> {
        let mut taken = Vec::new();
        while taken.len() < most
            && bytes > 0
            && let Some(slot) = self.switches.pop_front()
        {
            match self.switching.remove(&slot) {
                Some(staged) if self.table[slot].read_at < staged.edge => {
                    bytes = bytes.saturating_sub(if let Next::Row(data) = &staged.next { data.len() } else { 0 });
                    taken.push((self.item(slot, true, now), staged));
                }
                // A pass that was under way has read the row since the edge, and knows better.
                _ => {
                    self.table[slot].set(Flag::Switching, false);
                    self.replan(slot, now);
                }
            }
        }
        if self.switches.is_empty() {
            (self.switches, self.switching) = Default::default();
        }
        taken
    }

    /// `written` is the new value's digest, whether it is a marker, and its expiry. None sends the key down the
    /// ordinary pass, ahead of the confirmations.
    pub fn switched(&mut self, item: &Item, written: Option<(Option<NonZeroU64>, bool, Seen)>, now: Millis) {
        let entry = &mut self.table[item.slot];
        entry.set(Flag::Switching, false);
        entry.set(Flag::Switched, written.is_some());
        if let Some((digest, is_marker, seen)) = written {
            entry.set(Flag::Marker, is_marker);
            entry.status = if digest.is_some() { Status::Confirmed } else { Status::NoRow };
            (entry.digest, entry.stamp, entry.expires, entry.epoch) =
                (digest, seen.stamp, seen.expires, entry.epoch.wrapping_add(1));
            self.members.count(&self.table[item.slot], |tally| tally.changed += 1);
            self.unsaved.confirmed.push(item.slot);
        }
        self.replan(item.slot, now);
    }
}
