//! Keeping up with what Redis really holds: its notices, surveys and sweeps. None of this reads the source.

use std::collections::VecDeque;

use super::entry::{Entry, Flag, Status};
use super::{Agenda, Lane, Slot, margin};
use crate::cache::Expiry;
use crate::key::Id;
use crate::time::{MINUTE, Millis, NEVER, SECOND};

/// So many keys lost at once are refilled hottest first, and not ahead of the renewals.
pub(super) const MASS_LOSS: usize = 32;
const REMEMBERED: usize = 200;

/// A key's expiry.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Seen {
    pub stamp: u32,
    /// When readers will find it expired, logically or physically. Zero if it is absent.
    pub expires: Millis,
}

impl Seen {
    pub const ABSENT: Self = Self { stamp: 0, expires: 0 };
}

/// Servers before Redis 7.0 report an expiry to within two milliseconds.
pub(super) fn is_another_stamp(a: u32, b: u32) -> bool {
    (a.wrapping_sub(b) as i32).unsigned_abs() > 2
}

pub struct Probe {
    slot: Slot,
    epoch: u8,
    pub id: Id,
}

#[derive(Default)]
pub struct Looks {
    touched: Vec<Slot>,
    /// The next slot of a look at every key, or only at the unknown ones.
    survey: Option<(Slot, bool)>,
    sweep: Slot,
    /// Since when Redis has reported every change.
    tracked_since: Option<Millis>,
    pub lapses: u64,
    /// Deleted, evicted or flushed.
    pub losses: u64,
    /// The lapses since the last minute without one, and the time of the latest.
    spell: (u64, Millis),
    gone: VecDeque<(Millis, Id)>,
    /// Keys of the cache that no rule keeps, which Redis has said expired or were written.
    strangers: VecDeque<(Millis, Id)>,
}

impl Agenda {
    /// Redis has said that this key changed. Returns whether it is one of the agenda's.
    pub fn notice(&mut self, id: &str, now: Millis) -> bool {
        let Some(slot) = self.table.find(id) else {
            self.looks.strangers.drain(..self.looks.strangers.len().saturating_sub(REMEMBERED - 1));
            self.looks.strangers.push_back((now, id.into()));
            return false;
        };
        match self.table[slot].echoes {
            1.. => self.table[slot].echoes -= 1,
            _ => self.distrust(slot),
        }
        true
    }

    /// Someone else has written the key, perhaps without moving its expiry, so its version no longer speaks for it.
    pub(super) fn distrust(&mut self, slot: Slot) {
        if !self.table[slot].is(Flag::InFlight) {
            self.table[slot].version = 0;
        }
        self.touch(slot);
    }

    pub fn set_tracked_since(&mut self, since: Option<Millis>) {
        self.looks.tracked_since = since;
    }

    pub fn is_tracked(&self) -> bool {
        self.looks.tracked_since.is_some()
    }

    pub(super) fn vouched_expiry(&self, entry: &Entry, now: Millis) -> Option<Expiry> {
        let is_known =
            entry.status == Status::Confirmed && !entry.is(Flag::Touched) && entry.read_at > self.looks.tracked_since?;
        // The two clocks are less than 24 days apart, or else the fence fails and the key takes the ordinary pass.
        let skew = Millis::from(entry.stamp.wrapping_sub(entry.expires as u32) as i32);
        (is_known && (now..NEVER).contains(&entry.expires)).then_some(Expiry { stamp: entry.expires + skew, skew })
    }

    /// The source has said that this key's row changed.
    pub fn invalidate(&mut self, id: &str, now: Millis) {
        let Some(slot) = self.table.find(id).filter(|&slot| self.terms(slot).keeps) else { return };
        self.table[slot].version = 0;
        self.table[slot].owe(Lane::Fill, now);
        self.withdraw_staged(slot);
        self.replan(slot, now);
    }

    pub(super) fn touch(&mut self, slot: Slot) {
        let entry = &mut self.table[slot];
        if entry.is(Flag::InFlight) {
            entry.echoes = entry.echoes.saturating_sub(1);
        } else if !entry.is(Flag::Touched) && !self.errands_only {
            entry.set(Flag::Touched, true);
            self.looks.touched.push(slot);
        }
    }

    /// Has every key looked at, hottest first.
    pub fn survey(&mut self) {
        self.looks.survey = Some((0, true));
    }

    pub(super) fn survey_new(&mut self) {
        self.looks.survey = Some((0, self.looks.survey.is_some_and(|(_, every_key)| every_key)));
    }

    pub fn is_keeping(&self) -> bool {
        !self.errands_only
    }

    fn is_surveying(&self) -> bool {
        self.looks.survey.is_some() && !self.errands_only
    }

    /// Keys to look at now: those that were touched, then the survey's next.
    pub fn take_probes(&mut self, most: usize) -> Vec<Probe> {
        let mut probes = Vec::new();
        while probes.len() < most
            && let Some(slot) = self.looks.touched.pop()
        {
            if self.table[slot].take(Flag::Touched) {
                probes.extend(self.probe(slot));
            }
        }
        while probes.len() < most
            && let Some((slot, every_key)) = self.looks.survey.filter(|_| !self.errands_only)
        {
            self.looks.survey = (slot < self.table.end()).then_some((slot + 1, every_key));
            if slot < self.table.end() && (every_key || self.table[slot].status == Status::Unknown) {
                probes.extend(self.probe(slot));
            }
        }
        probes
    }

    /// The next keys of the endless round over those that should be in Redis.
    pub fn take_sweep(&mut self, most: usize) -> Vec<Probe> {
        let mut probes = Vec::new();
        for _ in 0..self.table.end().min(most as Slot * 8) {
            if probes.len() == most || self.errands_only {
                break;
            }
            self.looks.sweep = (self.looks.sweep + 1) % self.table.end();
            let entry = &self.table[self.looks.sweep];
            if (entry.is_present() || entry.status == Status::Unknown) && !entry.is(Flag::InFlight) {
                probes.extend(self.probe(self.looks.sweep));
            }
        }
        probes
    }

    fn probe(&mut self, slot: Slot) -> Option<Probe> {
        let entry = &mut self.table[slot];
        if entry.is(Flag::InFlight) {
            self.touch(slot);
            return None;
        }
        entry.echoes = 0;
        let (epoch, is_vacant) = (entry.epoch, entry.is(Flag::Vacant));
        (!is_vacant).then(|| Probe { slot, epoch, id: self.table.id(slot).into() })
    }

    /// Takes what each probe found, with its expiry in Redis; None where its node did not answer.
    /// Returns the share of the keys thought present that have gone.
    pub fn looked(&mut self, probes: &[Probe], found: &[Option<(Seen, Expiry)>], now: Millis) -> f64 {
        let expected = || {
            probes
                .iter()
                .zip(found)
                .filter(|(probe, _)| self.table[probe.slot].is_present() && self.table[probe.slot].epoch == probe.epoch)
        };
        let lost = expected().filter(|(_, found)| found.is_some_and(|(seen, _)| seen == Seen::ABSENT)).count();
        let share = lost as f64 / expected().count().max(1) as f64;
        for (probe, found) in probes.iter().zip(found) {
            let entry = &self.table[probe.slot];
            match found {
                _ if entry.is(Flag::Vacant) => {}
                _ if entry.epoch != probe.epoch => self.touch(probe.slot),
                Some((seen, _)) if *seen == Seen::ABSENT => self.saw_absent(probe.slot, lost > MASS_LOSS, now),
                Some((seen, expiry)) => self.saw_present(probe.slot, *seen, *expiry, now),
                None => {}
            }
        }
        share
    }

    /// The look failed, so these keys are still to be looked at.
    pub fn not_looked(&mut self, probes: &[Probe]) {
        probes.iter().for_each(|probe| self.touch(probe.slot));
    }

    pub(super) fn saw_absent(&mut self, slot: Slot, in_a_mass: bool, now: Millis) {
        let entry = &self.table[slot];
        let status = match entry.status {
            Status::Absent | Status::NoRow | Status::Failed if !entry.is_present() => return,
            Status::Failed => Status::Failed,
            _ => Status::Absent,
        };
        if entry.is_present() && self.terms(slot).keeps {
            self.count_loss(slot, now);
            let entry = &mut self.table[slot];
            if !in_a_mass && !entry.is(Flag::BackingOff) {
                let wait = entry.debounce(now);
                entry.wait_for(Lane::Asked, now + wait);
            }
        }
        self.unconfirm(slot, status, Seen::ABSENT);
        self.replan(slot, now);
    }

    /// A key that was thought present is gone: it lapsed if its time had come, and otherwise someone removed it.
    pub(super) fn count_loss(&mut self, slot: Slot, now: Millis) {
        let (entry, terms) = (&self.table[slot], self.terms(slot));
        let meant_to_lapse = entry.status == Status::Foreign
            || !terms.keeps
            || (entry.is(Flag::Marker) && entry.expires >= terms.opened - SECOND && entry.read_at < terms.opened);
        if entry.expires > now + SECOND / 20 {
            self.looks.losses += 1;
            self.table[slot].set(Flag::Disturbed, true);
        } else if meant_to_lapse || entry.expires >= terms.marker_limit() - SECOND / 10 {
            return;
        } else {
            self.looks.lapses += 1;
            self.looks.spell = (self.recent_lapses(now) + 1, now);
            self.members.count(entry, |tally| tally.lapses += 1);
        }
        if self.looks.gone.len() == REMEMBERED {
            self.looks.gone.pop_front();
        }
        self.looks.gone.push_back((now, self.table.id(slot).into()));
    }

    fn saw_present(&mut self, slot: Slot, seen: Seen, expiry: Expiry, now: Millis) {
        let keeps = self.terms(slot).keeps;
        let entry = &mut self.table[slot];
        let is_rewritten = is_another_stamp(entry.stamp, seen.stamp);
        match entry.status {
            Status::Unknown if entry.digest.is_some() && !expiry.may_be_provisional(now) => {
                entry.status = Status::Confirmed;
                // The key moved while no daemon ran, or so shortly before a crash that the new fence was not stored.
                if self.is_fence_broken(slot, expiry) {
                    self.withdraw_staged(slot);
                }
            }
            Status::Unknown | Status::Absent | Status::NoRow => self.unconfirm(slot, Status::Unconfirmed, seen),
            _ if !is_rewritten && (entry.expires - seen.expires).abs() < SECOND => return,
            Status::Confirmed | Status::Foreign if is_rewritten && keeps => {
                // The application rewrote it or moved its TTL. One extra read each period shows whether its value is
                // right; a TTL cut short may be an invalidation, and is always followed up.
                let is_cut_short =
                    seen.expires < entry.expires && seen.expires < now + margin(self.timing.life(entry.lacks_row()));
                let is_first = !entry.is(Flag::Rechecked);
                if is_cut_short && entry.status == Status::Confirmed {
                    let wait = entry.debounce(now);
                    entry.owe(if is_first { Lane::Overdue } else { Lane::Renew }, now + wait);
                } else if is_first {
                    entry.owe(Lane::Renew, now + self.timing.settle);
                }
                entry.set(Flag::Rechecked, true);
                entry.set(Flag::Disturbed, true);
                // A persistent key has no expiry to move, and shows a rewrite only by its logical one.
                let is_persistent = expiry.at() == NEVER && !entry.is(Flag::Rescuing);
                if is_persistent || self.is_fence_broken(slot, expiry) {
                    self.unstage(slot);
                }
            }
            _ => {}
        }
        (self.table[slot].stamp, self.table[slot].expires) = (seen.stamp, seen.expires);
        self.replan(slot, now);
    }

    /// Some of the kept keys that were found expired or removed since then, and then the others that changed.
    pub fn gone_since(&self, since: Millis) -> impl Iterator<Item = &Id> {
        self.looks.gone.iter().chain(&self.looks.strangers).filter(move |(at, _)| *at >= since).map(|(_, id)| id)
    }

    pub fn recent_lapses(&self, now: Millis) -> u64 {
        if now - self.looks.spell.1 < MINUTE { self.looks.spell.0 } else { 0 }
    }

    /// Lapses, and keys lost before their time.
    pub fn losses(&self) -> (u64, u64) {
        (self.looks.lapses, self.looks.losses)
    }

    pub fn has_chores(&self) -> bool {
        !self.rescues.is_empty() || self.is_switching() || !self.looks.touched.is_empty() || self.is_surveying()
    }
}
