//! From what is known of a key to its lane and its timer.

use super::entry::{Entry, Flag, Status};
use super::queue::Wheel;
use super::{Agenda, Lane, Phase, Slot, Terms, margin, timing};
use crate::time::{Millis, NEVER, SECOND};

/// The most urgent read that a key is ready for, and when that answer next changes.
pub(super) struct Prospect {
    now: Millis,
    pub lane: Option<(Lane, Millis)>,
    pub wake: Millis,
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
    pub(super) fn is_shed(&self, entry: &Entry, terms: &Terms) -> bool {
        self.ceiling < u32::MAX && (entry.rank >= self.ceiling || (!terms.listed && self.members.has_lists()))
    }

    pub(super) fn is_periodic(&self, entry: &Entry, terms: &Terms) -> bool {
        let settled = matches!(entry.status, Status::Confirmed | Status::NoRow | Status::Foreign);
        settled && terms.keeps && !terms.paused && !entry.is(Flag::BackingOff) && !entry.is(Flag::Switching)
    }

    /// When a key's periodic read is due, and when it is overdue.
    pub(super) fn renewal(&self, slot: Slot, terms: &Terms) -> (Millis, Millis) {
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

    pub(super) fn prospect(&self, slot: Slot, now: Millis) -> Prospect {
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
        let wants_staging = entry.is(Flag::Restage) || !(entry.is(Flag::Staged) || entry.is(Flag::StageTried));
        if entry.status == Status::Confirmed && wants_staging && prospect.now < terms.edge {
            prospect.offer(Lane::Stage, terms.stage_from);
        }
    }

    /// Puts a key in the lane and on the timer that its state calls for, or forgets it if nothing wants it.
    pub(super) fn replan(&mut self, slot: Slot, now: Millis) {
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
            Lane::Stage => (lane, u32::from(entry.is(Flag::Staged)) << 31 | entry.rank),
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
}
