//! Keys waiting for a time, and keys waiting for a worker. Neither is ever searched: a slot that has moved on is
//! skipped when it comes up.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, VecDeque};

use serde::{Deserialize, Serialize};

use super::table::Slot;
use crate::time::Millis;

/// Why a key is to be read, most urgent first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Lane {
    /// A reader or an operator waits, or the application has just deleted it.
    Asked,
    /// Its time for retries has begun.
    Overdue,
    /// Readers get nothing, or a value from before an edge.
    Fill,
    /// It is probably right, and should be confirmed.
    Reread,
    /// Its value for the next edge is to be loaded.
    Stage,
    /// Its turn has come, with time to spare.
    Renew,
    /// Only the stats ask for it, so it gets what is left.
    Sampled,
}

impl Lane {
    pub const ALL: [Self; 7] =
        [Self::Asked, Self::Overdue, Self::Fill, Self::Reread, Self::Stage, Self::Renew, Self::Sampled];
}

#[derive(Default)]
pub struct Lanes([Queue; Lane::ALL.len()]);

/// Slots, each below its order in one number. A whole list arrives in order, and then needs no heap.
#[derive(Default)]
struct Queue {
    in_order: VecDeque<u64>,
    others: BinaryHeap<Reverse<u64>>,
}

impl Queue {
    fn first(&self) -> Option<u64> {
        self.in_order.front().into_iter().chain(self.others.peek().map(|Reverse(packed)| packed)).min().copied()
    }
}

impl Lanes {
    pub fn push(&mut self, lane: Lane, order: u32, slot: Slot) {
        let (queue, packed) = (&mut self.0[lane as usize], u64::from(order) << 32 | u64::from(slot));
        if queue.in_order.back().is_none_or(|&last| last <= packed) {
            queue.in_order.push_back(packed)
        } else {
            queue.others.push(Reverse(packed))
        }
    }

    pub fn peek(&self, lane: Lane) -> Option<(u32, Slot)> {
        self.0[lane as usize].first().map(|packed| ((packed >> 32) as u32, packed as Slot))
    }

    pub fn pop(&mut self, lane: Lane) -> Option<Slot> {
        let queue = &mut self.0[lane as usize];
        let first = queue.first()?;
        if queue.in_order.pop_front_if(|front| *front == first).is_none() {
            queue.others.pop();
        }
        if queue.first().is_none() {
            queue.in_order.shrink_to(4096);
            queue.others.shrink_to(4096);
        }
        Some(first as Slot)
    }
}

/// Timers in buckets that are wider the further off they are, so that there are never more than a few thousand.
#[derive(Default)]
pub struct Wheel(BTreeMap<Millis, Vec<Slot>>);

impl Wheel {
    /// When a timer for `at` fires: late by at most 0.4% of the wait, or 8 ms.
    pub fn round(at: Millis, now: Millis) -> Millis {
        let width = 1 << ((at - now) / 256).max(8).ilog2();
        (at + width - 1) / width * width
    }

    pub fn push(&mut self, rounded: Millis, slot: Slot) {
        self.0.entry(rounded).or_default().push(slot);
    }

    pub fn next(&self) -> Option<Millis> {
        self.0.first_key_value().map(|(at, _)| *at)
    }

    pub fn pop_due(&mut self, now: Millis) -> Option<(Millis, Vec<Slot>)> {
        self.0.first_entry().filter(|bucket| *bucket.key() <= now).map(|bucket| bucket.remove_entry())
    }

    pub fn until(&self, limit: Millis) -> impl Iterator<Item = (Millis, Slot)> {
        self.0.range(..=limit).flat_map(|(at, slots)| slots.iter().map(|slot| (*at, *slot)))
    }

    /// Drops the timers up to `limit` that `is_live` disowns.
    pub fn prune(&mut self, limit: Millis, is_live: impl Fn(Millis, Slot) -> bool) {
        self.0.range_mut(..=limit).for_each(|(at, slots)| slots.retain(|slot| is_live(*at, *slot)));
    }
}
