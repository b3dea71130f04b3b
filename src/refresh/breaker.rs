//! Stops asking a source that is failing, and asks less of one that is slowing down.

use std::collections::VecDeque;

use crate::time::{Millis, SECOND};

const REMEMBERED: usize = 20;
const FEWEST_FAILURES: usize = 3;
const FIRST_REST: Millis = SECOND / 4;
const LONGEST_REST: Millis = 2 * SECOND;

#[derive(Default)]
pub struct Breaker {
    /// Whether each recent query failed.
    recent: VecDeque<bool>,
    /// While open: how long it rests between probes.
    rest: Option<Millis>,
    /// No batch starts before this.
    next_at: Millis,
    /// The time for each id, as a slow average that falls faster than it rises, and as a quick one.
    usual: f64,
    lately: f64,
    latency: Millis,
}

impl Breaker {
    pub fn is_open(&self) -> bool {
        self.rest.is_some()
    }

    /// Latency is at four times its usual, and long enough to matter.
    pub fn is_slowed(&self) -> bool {
        self.lately > 4.0 * self.usual && self.latency > 100
    }

    pub fn next_at(&self) -> Millis {
        self.next_at
    }

    /// Notes that a batch starts. While the breaker is open that is a probe, and the next waits for its result, or for
    /// `patience` if none comes. While the source is slow, batches go one at a time with a gap between.
    pub fn start(&mut self, patience: Millis, now: Millis) {
        if self.is_open() {
            self.next_at = now + patience;
        } else if self.is_slowed() {
            self.next_at = now + self.latency * 3 / 2;
        }
    }

    /// A probe ended without asking the source anything.
    pub fn abandon(&mut self, now: Millis) {
        self.next_at = self.next_at.min(now + self.rest.unwrap_or(self.latency * 3 / 2));
    }

    pub fn succeeded(&mut self, ids: usize, latency: Millis, now: Millis) {
        if self.rest.take().is_some() {
            self.recent.clear();
            self.next_at = now;
        }
        self.remember(false);
        // A query costs about as much as a hundred ids.
        let cost = (latency + 1) as f64 / (ids + 100) as f64;
        let is_first = self.usual == 0.0;
        self.usual += (cost - self.usual)
            * if is_first {
                1.0
            } else if cost < self.usual {
                0.1
            } else {
                0.01
            };
        self.lately += (cost - self.lately) * if is_first { 1.0 } else { 0.5 };
        self.latency = latency;
    }

    pub fn failed(&mut self, now: Millis) {
        self.remember(true);
        let failures = self.recent.iter().filter(|&&failed| failed).count();
        if self.is_open() || (failures >= FEWEST_FAILURES && failures * 10 >= self.recent.len() * 3) {
            let rest = self.rest.map_or(FIRST_REST, |rest| (rest * 2).min(LONGEST_REST));
            (self.rest, self.next_at) = (Some(rest), now + rest);
        }
    }

    fn remember(&mut self, failed: bool) {
        if self.recent.len() == REMEMBERED {
            self.recent.pop_front();
        }
        self.recent.push_back(failed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after_failing_every(nth: i64) -> bool {
        let mut breaker = Breaker::default();
        (1..200).any(|now| {
            if now % nth == 0 {
                breaker.failed(now)
            } else {
                breaker.succeeded(100, 5, now)
            }
            breaker.is_open()
        })
    }

    #[test]
    fn it_opens_at_about_thirty_percent() {
        assert!(after_failing_every(3));
        assert!(!after_failing_every(5));
    }

    #[test]
    fn probes_back_off_and_one_success_closes_it() {
        let mut breaker = Breaker::default();
        (0..3).for_each(|_| breaker.failed(0));
        let mut rests = Vec::new();
        for _ in 0..5 {
            let now = breaker.next_at();
            breaker.start(9000, now);
            assert_eq!(breaker.next_at(), now + 9000, "one probe at a time");
            breaker.failed(now);
            rests.push(breaker.next_at() - now);
        }
        assert_eq!(rests, [500, 1000, 2000, 2000, 2000]);
        breaker.succeeded(1, 1, 50_000);
        assert!(!breaker.is_open() && breaker.next_at() <= 50_000);
    }

    #[test]
    fn climbing_latency_spaces_batches_until_it_falls() {
        let mut breaker = Breaker::default();
        (0..50).for_each(|_| breaker.succeeded(500, 10, 0));
        (0..2).for_each(|_| breaker.succeeded(500, 400, 0));
        breaker.start(9000, 1000);
        assert_eq!(breaker.next_at(), 1600);
        breaker.succeeded(500, 10, 2000);
        assert!(!breaker.is_slowed());
    }
}
