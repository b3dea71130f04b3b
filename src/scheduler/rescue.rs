//! Keeping a confirmed value alive, up to `max_stale`, when it cannot be read in time.

use super::entry::{Flag, Status};
use super::look::MASS_LOSS;
use super::{Agenda, Change, Item, Lane, Seen, Slot, margin};
use crate::cache::Expiry;
use crate::time::{Millis, NEVER, SECOND};

pub enum Rescued {
    Extended {
        seen: Seen,
        carried: Option<(i64, Expiry, Option<[u8; 20]>)>,
    },
    /// Redis holds something else than was confirmed, or nothing.
    Declined(Seen),
    /// It could not be tried, or lost a race.
    Retry,
}

impl Agenda {
    /// When a confirmed value that has not been read again is to be extended unread, if it can be.
    pub(super) fn rescue_at(&self, slot: Slot) -> Millis {
        let (entry, terms) = (&self.table[slot], self.terms(slot));
        if entry.digest.is_none()
            || !entry.is_present()
            || entry.is(Flag::Rescuing)
            || self.errands_only
            || !terms.keeps
            || self.is_shed(entry, terms)
        {
            return NEVER;
        }
        let is_marker = entry.is(Flag::Marker);
        let limit =
            self.timing.stale_at(is_marker, entry.read_at).min(if is_marker { terms.marker_limit() } else { NEVER });
        if limit > entry.expires + SECOND / 10 {
            entry.expires - margin(self.timing.life(is_marker)) / 2
        } else {
            NEVER
        }
    }

    pub fn take_rescues(&mut self, most: usize, now: Millis) -> Vec<Item> {
        let slots: Vec<Slot> = self.rescues.drain(..most.min(self.rescues.len())).collect();
        let mut items = Vec::new();
        for slot in slots {
            // It may have been confirmed, paused or let go while it waited.
            self.table[slot].set(Flag::Rescuing, false);
            if self.rescue_at(slot) <= now {
                self.table[slot].set(Flag::Rescuing, true);
                items.push(self.item(slot, false, now));
            } else {
                self.replan(slot, now);
            }
        }
        items
    }

    pub fn rescued(&mut self, items: &[Item], results: Vec<Rescued>, now: Millis) {
        for (item, result) in items.iter().zip(results) {
            let entry = &mut self.table[item.slot];
            entry.set(Flag::Rescuing, false);
            match result {
                // A pass has finished meanwhile, and knows better.
                _ if (entry.read_at, entry.digest) != (item.read_at, item.digest) => self.touch(item.slot),
                Rescued::Retry => {}
                Rescued::Extended { seen, carried } => {
                    (entry.stamp, entry.expires) = (seen.stamp, seen.expires);
                    entry.epoch = entry.epoch.wrapping_add(1);
                    self.carry_staged(item.slot, Change::None, carried);
                }
                Rescued::Declined(Seen::ABSENT) => self.saw_absent(item.slot, items.len() > MASS_LOSS, now),
                Rescued::Declined(seen) => {
                    let wait = entry.debounce(now);
                    entry.wait_for(Lane::Overdue, now + wait);
                    self.unconfirm(item.slot, Status::Unconfirmed, seen);
                }
            }
            self.replan(item.slot, now);
        }
    }
}
