//! How much of the plan fits in a Redis that is full.
//!
//! Refilling what Redis has just evicted only evicts something else. So when writes are refused, or kept keys are
//! evicted, the coldest keys are let go, and they come back only as there is room, or slowly to find out.

use crate::time::{Millis, SECOND};

/// After shedding, the keys that were let go need time to expire or be evicted before the effect can be judged.
const PATIENCE: Millis = 2 * SECOND;
const PROBE: Millis = 30 * SECOND;

/// Since the last reading.
#[derive(Debug, Default, Clone, Copy)]
pub struct Reading {
    pub refused_writes: u64,
    pub evicted: u64,
    /// Kept keys that went before their time.
    pub lost: u64,
    pub kept: u64,
    pub present: u64,
    /// How many more kept keys the free memory would hold, if Redis has a limit.
    pub room: Option<u64>,
}

#[derive(Default)]
pub struct Pressure {
    /// None while everything is kept.
    pub share: Option<f64>,
    changed_at: Millis,
}

impl Pressure {
    pub fn update(&mut self, reading: Reading, now: Millis) {
        let Reading { refused_writes, evicted, lost, kept, present, room } = reading;
        let (share, kept) = (self.share.unwrap_or(1.0), kept.max(1) as f64);
        // A cache that is always full evicts an unread kept key now and then. That is not thrashing.
        let is_thrashing = evicted.min(lost) as f64 > (kept * share / 200.0).max(2.0);
        let spare = room.map_or(1.0, |room| room as f64 / kept / 2.0);
        let rested = now - self.changed_at;
        let next = if refused_writes > 0 || is_thrashing {
            if rested < PATIENCE && self.share.is_some() {
                return;
            } else {
                (share.min(present as f64 / kept) * 0.9).max(1.0 / kept)
            }
        } else if self.share.is_some() && rested >= PATIENCE && spare >= 0.05 {
            share + spare
        } else if self.share.is_some() && rested >= PROBE {
            share + 0.02
        } else {
            return;
        };
        (self.share, self.changed_at) = (Some(next).filter(|&share| share < 1.0 || refused_writes > 0), now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_settles_below_what_fits_and_recovers_with_room() {
        let (mut pressure, mut wasted) = (Pressure::default(), 0);
        for second in 0..3600 {
            let wanted = (pressure.share.unwrap_or(1.0) * 10_000.0) as u64;
            let (present, over) = (wanted.min(4000), wanted.saturating_sub(4000));
            wasted += if second > 0 { over } else { 0 };
            pressure.update(
                Reading { evicted: over, lost: over, kept: 10_000, present, room: Some(0), ..Reading::default() },
                second * SECOND,
            );
            assert!((0.3..0.43).contains(&pressure.share.unwrap()), "{second}");
        }
        assert!(wasted < 3600 * 15, "{wasted} refills were evicted in an hour");
        pressure
            .update(Reading { kept: 10_000, present: 4000, room: Some(50_000), ..Reading::default() }, 4000 * SECOND);
        assert_eq!(pressure.share, None);
    }

    #[test]
    fn evictions_of_other_keys_and_deletes_by_the_application_shed_nothing() {
        let mut pressure = Pressure::default();
        for (evicted, lost) in [(5000, 1), (0, 5000)] {
            pressure
                .update(Reading { evicted, lost, kept: 10_000, present: 9000, room: Some(0), ..Reading::default() }, 0);
            assert_eq!(pressure.share, None);
        }
    }
}
