//! Cutting the most urgent keys into a batch.

use std::num::NonZeroU64;

use super::entry::{Flag, Status};
use super::{Agenda, Lane, Phase, Slot, Terms, timing};
use crate::cache::Expiry;
use crate::key::Id;
use crate::time::Millis;

/// Keys to read with one query. They belong to no other batch until [`Agenda::finish`].
pub struct Batch {
    pub(super) serial: u64,
    pub lane: Lane,
    pub items: Vec<Item>,
}

#[derive(Debug, Clone)]
pub struct Item {
    pub(super) slot: Slot,
    /// The owed read that this one serves.
    pub(super) owed: Option<Lane>,
    pub id: Id,
    pub terms: Terms,
    pub digest: Option<NonZeroU64>,
    pub read_at: Millis,
    /// The confirmed version, if reading only that will do.
    pub version: u32,
    pub is_marker: bool,
    pub is_sliding: bool,
    /// When it was last seen. A key that has not been looked for is neither.
    pub is_absent: bool,
    pub is_present: bool,
    /// With `version`: its expiry, if Redis would have reported any change since it was confirmed.
    pub vouched: Option<Expiry>,
}

impl Item {
    /// Whether it would be a surprise if a row that it had were gone.
    pub fn is_expected_to_last(&self) -> bool {
        self.terms.listed && self.read_at >= self.terms.crossed
    }
}

impl Agenda {
    /// How urgent the next batch is. Lower comes first.
    pub fn urgency(&mut self) -> Option<(Lane, u32)> {
        // While values are being switched in, Redis's time goes to them, and their confirmations wait.
        let least_urgent = if self.is_switching() { Lane::Fill } else { Lane::Sampled };
        Lane::ALL.into_iter().filter(|&lane| lane <= least_urgent).find_map(|lane| {
            while let Some((order, slot)) = self.lanes.peek(lane) {
                if self.table[slot].queued == Some(lane) {
                    return Some((lane, order));
                }
                self.lanes.pop(lane);
            }
            None
        })
    }

    /// The most urgent keys, at most `most` of them and all from one lane, but for renewals brought forward.
    pub fn take(&mut self, most: usize, now: Millis) -> Option<Batch> {
        let (lane, _) = self.urgency()?;
        self.serial += 1;
        let mut batch = Batch { serial: self.serial, lane, items: Vec::with_capacity(most.min(self.table.len())) };
        let is_renewal = matches!(lane, Lane::Overdue | Lane::Renew);
        for source in [Some(lane), is_renewal.then_some(Lane::Renew)].into_iter().flatten() {
            while batch.items.len() < most
                && let Some(slot) = self.lanes.pop(source)
            {
                // One query has one `:now`.
                let same_edge = lane != Lane::Stage
                    || batch.items.first().is_none_or(|first| first.terms.edge == self.terms(slot).edge);
                if self.table[slot].queued == Some(source) && same_edge {
                    batch.items.push(self.dispatch(slot, lane, now));
                } else if self.table[slot].queued == Some(source) {
                    self.lanes.push(source, self.table[slot].rank, slot);
                    break;
                }
            }
        }
        if is_renewal || lane == Lane::Sampled {
            for slot in self.nearly_due(most - batch.items.len(), is_renewal, now) {
                if !self.table[slot].is(Flag::InFlight) {
                    batch.items.push(self.dispatch(slot, lane, now));
                }
            }
        }
        Some(batch)
    }

    /// Keys within their slack of being due. Reading them now saves a query later.
    fn nearly_due(&mut self, room: usize, listed: bool, now: Millis) -> Vec<Slot> {
        let horizon = now + timing::slack(self.timing.period(false, None).max(self.timing.period(true, None)));
        let (mut found, mut reached) = (Vec::new(), now);
        for (at, slot) in self.wheel.until(horizon).take(room * 8) {
            if found.len() == room {
                break;
            }
            reached = at;
            let (entry, terms) = (&self.table[slot], self.terms(slot));
            if entry.armed == at as u32
                && terms.listed == listed
                && self.is_periodic(entry, terms)
                && !entry.is(Flag::InFlight)
            {
                let period = self.timing.period(entry.lacks_row(), terms.refresh);
                found.extend((self.renewal(slot, terms).0 <= now + timing::slack(period)).then_some(slot));
            }
        }
        self.wheel.prune(reached, |at, slot| self.table[slot].armed == at as u32);
        found
    }

    fn dispatch(&mut self, slot: Slot, lane: Lane, now: Millis) -> Item {
        let entry = &mut self.table[slot];
        let owed = if lane != Lane::Stage && entry.owed_at <= now { entry.owed.take() } else { None };
        entry.set(Flag::InFlight, true);
        (entry.queued, entry.echoes, entry.epoch) = (None, 0, entry.epoch.wrapping_add(1));
        self.replan(slot, now);
        Item { owed, ..self.item(slot, lane == Lane::Asked, now) }
    }

    pub(super) fn item(&self, slot: Slot, whole: bool, now: Millis) -> Item {
        let (entry, id, terms) = (&self.table[slot], self.table.id(slot), *self.terms(slot));
        // A version can lie, so each key is read whole at its own phase of `full_read`, and whenever a change is expected.
        let trusts_version = entry.version != 0
            && !whole
            && entry.read_at >= terms.fresh_since
            && Phase::of(id).next(entry.read_at, self.timing.full_read) > now;
        Item {
            slot,
            owed: None,
            id: id.into(),
            terms,
            digest: entry.digest,
            read_at: entry.read_at,
            version: if trusts_version { entry.version } else { 0 },
            is_marker: entry.is(Flag::Marker),
            is_sliding: entry.is(Flag::Sliding),
            is_absent: entry.status == Status::Absent,
            is_present: entry.is_present(),
            vouched: trusts_version.then(|| self.vouched_expiry(entry, now)).flatten(),
        }
    }

    /// The key's terms now, if a value that was read at `read_at` may still be written to it.
    pub fn may_write(&self, item: &Item, read_at: Millis, now: Millis) -> Option<Terms> {
        let (entry, terms) = (&self.table[item.slot], self.terms(item.slot));
        let wanted = entry.is(Flag::Awaited) || (self.is_member(entry) && !terms.paused && !self.errands_only);
        (wanted && read_at >= terms.last_edge && (now < terms.edge || read_at >= terms.edge)).then_some(*terms)
    }
}
