//! When a key expires: exactly, on Redis's clock, for fences; and on keepwarm's, for planning.
//!
//! keepwarm writes absolute expiries. So it knows each key's without asking, and a write that a frozen process sends
//! late has already expired.
//!
//! A provisional value is marked by its expiry, which is 2 modulo 256, while no lasting expiry that keepwarm writes is
//! within 5 of that. So any pass of any process, even after a crash, can tell that a value is not to be extended
//! unread. The commit script tests for the same mark.

use crate::time::{Millis, NEVER, SECOND};

/// The longest that an unconfirmed value lives.
pub const PROVISIONAL_TTL: Millis = 10 * SECOND;

const PERSISTENT: i64 = -1;
const ABSENT: i64 = -2;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Expiry {
    /// What PEXPIRETIME gives.
    pub stamp: i64,
    /// Redis's clock minus the steady clock.
    pub skew: Millis,
}

impl Expiry {
    pub fn absent(skew: Millis) -> Self {
        Self { stamp: ABSENT, skew }
    }

    pub fn is_absent(self) -> bool {
        self.stamp == ABSENT
    }

    /// On the steady clock. [`NEVER`] for a persistent key, and 0 for an absent one.
    pub fn at(self) -> Millis {
        match self.stamp {
            PERSISTENT => NEVER,
            ABSENT => 0,
            stamp => stamp - self.skew,
        }
    }

    /// A confirmed value's expiry on the same node, at or just before `at`.
    pub fn lasting(self, at: Millis) -> Self {
        let stamp = at + self.skew;
        let stamp = if (stamp + 4) % 256 < 12 { stamp - 12 } else { stamp };
        Self { stamp: if at >= NEVER { PERSISTENT } else { stamp }, ..self }
    }

    /// An unconfirmed value's expiry on the same node, at most a quarter of a second before `at`.
    pub fn provisional(self, at: Millis) -> Self {
        Self { stamp: (at + self.skew - 2) / 256 * 256 + 2, ..self }
    }

    /// The slack is for servers that report an expiry only to within two milliseconds.
    pub fn may_be_provisional(self, now: Millis) -> bool {
        self.stamp > 0 && self.stamp % 256 <= 4 && self.at() <= now + PROVISIONAL_TTL
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_mark_tells_provisional_from_lasting() {
        let now = 1_800_000_000_000;
        for (at, skew, error) in (0..600).flat_map(|n| (-2..=2).map(move |error| (now + 5000 + n, n * 7 - 2000, error)))
        {
            let absent = Expiry { stamp: ABSENT, skew };
            let read_back = |expiry: Expiry| Expiry { stamp: expiry.stamp + error, skew };
            assert!(read_back(absent.provisional(at)).may_be_provisional(now));
            assert!((at - 256..=at).contains(&absent.provisional(at).at()));
            let lasting = absent.lasting(at);
            assert!(!read_back(lasting).may_be_provisional(now), "{}", lasting.stamp % 256);
            assert!((at - 16..=at).contains(&lasting.at()));
        }
    }
}
