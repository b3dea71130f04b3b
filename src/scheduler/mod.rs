//! What is due, and in which order. There is no I/O and no clock here: `now` comes in, and batches and the next
//! deadline go out.
//!
//! An [`Agenda`] holds one cache's keys. Every event changes what is known about a key and then calls
//! [`Agenda::replan`], the one place that turns that knowledge into a lane and a timer.

mod census;
mod entry;
mod errand;
mod journal;
mod look;
mod members;
mod outcome;
mod queue;
mod staging;
mod table;
mod terms;
mod timing;

use std::collections::VecDeque;
use std::num::NonZeroU64;
use std::sync::Arc;

use hashbrown::HashMap;

use crate::cache::Expiry;
use crate::key::Id;
use crate::time::{Millis, NEVER, SECOND};
pub use census::{Census, Counts, KeyReport};
pub use entry::Status;
use entry::{Entry, Flag};
pub use errand::{ErrandId, Progress};
pub use journal::{Confirmation, Journal, StageRecord};
pub use look::{Probe, Rescued, Seen};
pub use members::{Membership, Tally};
pub use outcome::{Change, Confirmed, Outcome, Setback};
pub use queue::Lane;
use queue::{Lanes, Wheel};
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
    switches: VecDeque<(Slot, Staged)>,
    unsaved: journal::Unsaved,
    /// Why a key is foreign or has failed.
    notes: HashMap<Slot, Arc<str>>,
    /// How long the last pass took, for the few keys where that eats into the margin.
    slow: HashMap<Slot, Millis>,
}

/// Keys to read with one query. They belong to no other batch until [`Agenda::finish`].
pub struct Batch {
    serial: u64,
    pub lane: Lane,
    pub items: Vec<Item>,
}

#[derive(Debug, Clone)]
pub struct Item {
    slot: Slot,
    /// The owed read that this one serves.
    owed: Option<Lane>,
    pub id: Id,
    pub terms: Terms,
    pub digest: Option<NonZeroU64>,
    pub read_at: Millis,
    /// The confirmed version, if reading only that will do.
    pub version: u32,
    pub is_marker: bool,
    pub is_sliding: bool,
    pub is_absent: bool,
    /// With `version`: its expiry, if Redis would have reported any change since it was confirmed.
    pub vouched: Option<Expiry>,
}

impl Item {
    /// Whether it would be a surprise if a row that it had were gone.
    pub fn is_expected_to_last(&self) -> bool {
        self.terms.listed && self.read_at >= self.terms.crossed
    }
}

/// The most urgent read that a key is ready for, and when that answer next changes.
struct Prospect {
    now: Millis,
    lane: Option<(Lane, Millis)>,
    wake: Millis,
}

impl Prospect {
    fn offer(&mut self, lane: Lane, at: Millis) {
        if at > self.now {
            self.wake = self.wake.min(at);
        } else if self.lane.is_none_or(|(best, _)| lane < best) {
            self.lane = Some((lane, at));
        }
    }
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

    /// How urgent the next batch is. Lower comes first.
    pub fn urgency(&mut self) -> Option<(Lane, u32)> {
        // While values are being switched in, Redis's time goes to them, and their confirmations wait.
        let least_urgent = if self.switches.is_empty() { Lane::Sampled } else { Lane::Fill };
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

    fn item(&self, slot: Slot, whole: bool, now: Millis) -> Item {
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
            vouched: trusts_version.then(|| self.vouched_expiry(entry, now)).flatten(),
        }
    }

    /// The key's terms now, if a value that was read at `read_at` may still be written to it.
    pub fn may_write(&self, item: &Item, read_at: Millis, now: Millis) -> Option<Terms> {
        let (entry, terms) = (&self.table[item.slot], self.terms(item.slot));
        let wanted = entry.is(Flag::Awaited) || (self.is_member(entry) && !terms.paused && !self.errands_only);
        (wanted && read_at >= terms.last_edge && (now < terms.edge || read_at >= terms.edge)).then_some(*terms)
    }

    fn is_shed(&self, entry: &Entry, terms: &Terms) -> bool {
        self.ceiling < u32::MAX && (entry.rank >= self.ceiling || (!terms.listed && self.members.has_lists()))
    }

    fn is_periodic(&self, entry: &Entry, terms: &Terms) -> bool {
        let settled = matches!(entry.status, Status::Confirmed | Status::NoRow | Status::Foreign);
        settled && terms.keeps && !terms.paused && !entry.is(Flag::BackingOff) && !entry.is(Flag::Switching)
    }

    /// When a key's periodic read is due, and when it is overdue.
    fn renewal(&self, slot: Slot, terms: &Terms) -> (Millis, Millis) {
        let entry = &self.table[slot];
        let period = self.timing.period(entry.lacks_row(), terms.refresh);
        let mut overdue = entry.read_at + period + 2 * timing::slack(period);
        let head_start = self.slow.get(&slot).map_or(0, |took| (2 * took).min(period / 2));
        // A marker that was cut short for an opening is meant to expire.
        let is_cut_short = entry.is(Flag::Marker) && entry.expires >= terms.marker_limit() - SECOND / 10;
        if entry.status == Status::Confirmed && !is_cut_short {
            // If the application keeps shortening the TTL, extensions without a read bridge the time in between.
            overdue = overdue
                .min(entry.expires - margin(self.timing.life(entry.lacks_row())) - head_start)
                .max(entry.read_at + period / 8);
        }
        (Phase::of(self.table.id(slot)).next(entry.read_at + timing::slack(period), period).min(overdue), overdue)
    }

    fn prospect(&self, slot: Slot, now: Millis) -> Prospect {
        let (entry, terms) = (&self.table[slot], self.terms(slot));
        let mut prospect = Prospect { now, lane: None, wake: NEVER };
        let unasked = !self.errands_only && !terms.paused && !self.is_shed(entry, terms);
        if entry.is(Flag::InFlight) || entry.is(Flag::Switching) || !(unasked || entry.is(Flag::Awaited)) {
            return prospect;
        }
        if let Some(lane) = entry.owed {
            prospect.offer(lane, entry.owed_at);
        }
        if !unasked || entry.is(Flag::BackingOff) {
            return prospect;
        }
        if entry.is_present() && entry.read_at < terms.fresh_since {
            prospect.offer(if entry.is(Flag::Switched) { Lane::Reread } else { Lane::Fill }, now);
        }
        match entry.status {
            _ if !terms.keeps => {}
            Status::Absent | Status::Failed => prospect.offer(Lane::Fill, now),
            Status::Unconfirmed => {
                prospect.offer(Lane::Reread, now);
                prospect.offer(Lane::Overdue, entry.expires - margin(self.timing.ttl));
            }
            Status::Confirmed | Status::NoRow | Status::Foreign => self.offer_periodic(slot, terms, &mut prospect),
            Status::Unknown => {}
        }
        prospect
    }

    fn offer_periodic(&self, slot: Slot, terms: &Terms, prospect: &mut Prospect) {
        let entry = &self.table[slot];
        let (due, overdue) = self.renewal(slot, terms);
        prospect.offer(Lane::Renew, due);
        prospect.offer(Lane::Overdue, overdue);
        if entry.lacks_row() {
            // The second read is for a row that is published a moment late.
            for at in [terms.fresh_since, terms.opened, terms.opened + self.timing.settle]
                .into_iter()
                .filter(|&at| entry.read_at < at)
            {
                prospect.offer(Lane::Overdue, at);
            }
        } else if entry.status == Status::Confirmed && entry.expires < terms.hold_until {
            prospect.offer(Lane::Reread, entry.read_at + SECOND);
        }
        if entry.status == Status::Confirmed
            && !entry.is(Flag::Staged)
            && (!entry.is(Flag::StageTried) || entry.is(Flag::Restage))
            && prospect.now < terms.edge
        {
            prospect.offer(Lane::Stage, terms.stage_from);
        }
    }

    /// Puts a key in the lane and on the timer that its state calls for, or forgets it if nothing wants it.
    fn replan(&mut self, slot: Slot, now: Millis) {
        let entry = &self.table[slot];
        if entry.is(Flag::Vacant) {
            return;
        } else if !self.is_member(entry)
            && ![Flag::Awaited, Flag::InFlight, Flag::Rescuing, Flag::Switching].iter().any(|&flag| entry.is(flag))
        {
            self.notes.remove(&slot);
            self.slow.remove(&slot);
            self.staged.remove(&slot);
            return self.table.remove(slot);
        }
        let Prospect { lane, mut wake, .. } = self.prospect(slot, now);
        let (rescue_at, is_listed) = (self.rescue_at(slot), self.terms(slot).listed);
        let entry = &mut self.table[slot];
        if rescue_at <= now {
            entry.set(Flag::Rescuing, true);
            self.rescues.push(slot);
        } else {
            wake = wake.min(rescue_at);
        }
        let lane = lane.map(|(lane, since)| match lane {
            Lane::Stage => (lane, entry.rank),
            // Among sampled keys too, the urgent ones come first.
            _ if !is_listed && !entry.is(Flag::Awaited) => (Lane::Sampled, (lane as u32) << 28 | entry.rank),
            Lane::Fill | Lane::Reread => (lane, entry.rank),
            _ => (lane, ((since - self.origin) / 128).max(0) as u32),
        });
        if let Some((lane, order)) = lane.filter(|(lane, _)| entry.queued != Some(*lane)) {
            self.lanes.push(lane, order, slot);
        }
        entry.queued = lane.map(|(lane, _)| lane);
        let rounded = if wake < NEVER / 2 { Wheel::round(wake, now) } else { 0 };
        if std::mem::replace(&mut entry.armed, rounded as u32) != rounded as u32 && rounded > 0 {
            self.wheel.push(rounded, slot);
        }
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
