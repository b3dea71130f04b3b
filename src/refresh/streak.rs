//! How a cache's last batches went, and so when its next may start.

use crate::cache::CacheError;
use crate::source::SourceError;
use crate::time::{self, Millis, SECOND};

/// Why a whole batch was put back.
#[derive(Debug, Clone, thiserror::Error)]
pub enum Failure {
    #[error("the source failed: {0}")]
    Source(#[from] SourceError),
    #[error("Redis failed: {0}")]
    Redis(#[from] CacheError),
    #[error("the source is a replica that is {}", if *.0 > time::DAY { "not replicating".into() } else { format!("{} behind", time::human(*.0)) })]
    Lagging(Millis),
    #[error("the cache is held")]
    Held,
    #[error("the source is paused, so it is not read")]
    Paused,
}

#[derive(Debug, Default)]
pub(super) struct Streak {
    /// The failure that the last batch met, if it did.
    pub failure: Option<Failure>,
    pub failures_in_a_row: u32,
    pub resume_at: Millis,
    is_probing: bool,
    /// A batch has ended, so the size of values is known.
    has_run: bool,
}

impl Streak {
    /// A cache that is failing or held, or whose values may turn out to be large, gets one batch at a time. No other
    /// starts before `give_up_at`, unless this one ends sooner.
    pub fn start(&mut self, give_up_at: Millis) {
        if self.failure.is_some() || !self.has_run {
            (self.resume_at, self.is_probing) = (give_up_at, true);
        }
    }

    pub fn end(&mut self, result: Result<(), Failure>, now: Millis) {
        *self = match result {
            Ok(()) => Self { has_run: true, ..Self::default() },
            // Batches that were under way together fail together, and count once.
            Err(failure) if now < self.resume_at && !self.is_probing => Self { failure: Some(failure), ..*self },
            Err(failure) => {
                let rest = match failure {
                    Failure::Held => SECOND,
                    _ => (50 << self.failures_in_a_row.min(5)).min(SECOND),
                };
                Self {
                    failure: Some(failure),
                    failures_in_a_row: self.failures_in_a_row + 1,
                    resume_at: now + rest,
                    is_probing: false,
                    has_run: true,
                }
            }
        };
    }
}
