//! How long a value lives, and when in that life it is renewed.
//!
//! Each key has a fixed *phase*, taken from its id, and is re-read whenever the clock reaches that phase of the period.
//! So keys that were warmed together drift apart within one period, the steady load is flat, and a restart changes
//! nothing. A key can be read a little early, by its *slack*, to fill a batch.
//!
//! ```text
//! read                                  due   overdue        rescue        expiry
//!  |------------------ period ------------|-slack-|----------- margin -----------|
//! ```

use xxhash_rust::xxh3::xxh3_64;

use crate::time::{Millis, SECOND};

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Timing {
    pub ttl: Millis,
    pub null_ttl: Millis,
    pub jitter: f64,
    pub max_stale: Millis,
    pub settle: Millis,
    pub full_read: Millis,
}

impl Timing {
    pub fn life(&self, is_marker: bool) -> Millis {
        if is_marker { self.null_ttl } else { self.ttl }
    }

    /// How often a key is read, given a rule's `refresh`.
    pub fn period(&self, is_marker: bool, refresh: Option<Millis>) -> Millis {
        let life = self.life(is_marker);
        (life - margin(life) - life / 20).min(refresh.map_or(life, |refresh| refresh * 4 / 5))
    }

    /// The last instant until which a value confirmed at `read_at` may be kept unread.
    pub fn stale_at(&self, is_marker: bool, read_at: Millis) -> Millis {
        read_at + self.max_stale.max(self.life(is_marker))
    }
}

/// The time left for retries when a renewal becomes overdue.
pub fn margin(life: Millis) -> Millis {
    (life * 15 / 100).max((life * 40 / 100).min(10 * SECOND))
}

pub fn slack(period: Millis) -> Millis {
    period / 16
}

/// A key's place in every period, as a fraction of 2³².
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Phase(u32);

impl Phase {
    /// Runs of 32 integers share a phase, since their rows share a page. Multiples of the golden ratio spread the runs
    /// more evenly than a hash would.
    pub fn of(id: &str) -> Self {
        let scattered = id
            .parse::<u64>()
            .map_or_else(|_| xxh3_64(id.as_bytes()), |number| (number / 32).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        Self((scattered >> 32) as u32)
    }

    pub fn share_of(self, length: Millis) -> Millis {
        ((i128::from(self.0) * i128::from(length)) >> 32) as Millis
    }

    /// The first instant after `after` at this phase of `period`.
    pub fn next(self, after: Millis, period: Millis) -> Millis {
        after + period - (after - self.share_of(period)).rem_euclid(period)
    }
}
