//! What a source may be asked: `workers` queries at once, and in any second `rate` ids plus one batch.
//!
//! governor paces the reads evenly. That alone would not keep the promise, since a locked table or a stalled network
//! lets queries that were paced apart run together. So a ledger also counts each id from before its query is sent
//! until a second after it has returned, and the bound holds whenever in between the database counts it.

use std::collections::VecDeque;
use std::num::NonZeroU32;
use std::sync::Arc;

use governor::clock::Clock;
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

use crate::problem::Problem;
use crate::source::Source;
use crate::time::{self, Millis, SECOND};

/// A second, and a little for clocks that are read in whole milliseconds.
const WINDOW: Millis = SECOND + 2;
/// Within every database's limit on parameters, even for ids with several parts.
const LARGEST_BATCH: u32 = 5000;
/// While queries take less than this, the wait for a worker is short too.
pub(super) const QUICK: Millis = 100;
/// For each worker. It divides into two shares and into three.
const ROOM: usize = 6;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Limits {
    pub rate: usize,
    pub batch: usize,
    pub workers: usize,
}

impl Limits {
    pub fn of(source: &Source) -> Result<Self, Problem> {
        let settings = &source.settings;
        let rate = settings.rate.unwrap_or(if source.is_http() { 50 } else { 2000 }).min(1_000_000_000);
        // A fill and its confirmation must fit in one second's budget.
        let largest = if source.is_http() { 1 } else { (rate / 2).clamp(1, LARGEST_BATCH) };
        let batch = settings.batch.unwrap_or((rate / 4).clamp(1, largest.min(2000)));
        let remedy = format!("Use 1 to {largest}: at most half of rate, {LARGEST_BATCH} for a database and 1 for HTTP");
        settings.place.require((1..=largest).contains(&batch), "batch", "out of range", remedy)?;
        Ok(Self { rate: rate as usize, batch: batch as usize, workers: settings.workers as usize })
    }

    /// How long the whole budget takes to read so many ids.
    pub fn time_to_read(self, ids: usize) -> Millis {
        ids as Millis * SECOND / self.rate as Millis
    }

    /// Timers are only good to a millisecond, so a very high rate needs a burst of several batches.
    fn burst(self) -> usize {
        self.batch.max(self.rate / 50)
    }

    /// It starts empty, so that a restart or a new rate gives no second burst.
    fn pacer(self) -> Arc<DefaultDirectRateLimiter> {
        let pacer = RateLimiter::direct(Quota::per_second(positive(self.rate)).allow_burst(positive(self.burst())));
        let _ = pacer.check_n(positive(self.burst()));
        Arc::new(pacer)
    }
}

fn positive(count: usize) -> NonZeroU32 {
    NonZeroU32::new(count as u32).unwrap_or(NonZeroU32::MIN)
}

#[derive(Default)]
pub(super) struct Ledger {
    reserved: usize,
    /// When each recent query returned, and its ids.
    spent: VecDeque<(Millis, usize)>,
    recent: usize,
}

impl Ledger {
    /// The error is when to ask again, unless a reservation ends sooner.
    pub fn reserve(&mut self, ids: usize, most: usize, now: Millis) -> Result<(), Millis> {
        while let Some((_, old)) = self.spent.pop_front_if(|(at, _)| *at + WINDOW <= now) {
            self.recent -= old;
        }
        let used = self.reserved + self.recent;
        if used + ids > most && used > 0 {
            return Err(self.spent.front().map_or(now, |(at, _)| *at) + WINDOW);
        }
        self.reserved += ids;
        Ok(())
    }

    pub fn spend(&mut self, ids: usize, now: Millis) {
        self.reserved -= ids;
        self.recent += ids;
        self.spent.push_back((now, ids));
    }
}

pub struct Budget {
    limits: Mutex<(Limits, Arc<DefaultDirectRateLimiter>)>,
    /// governor does not serve its waiters in order, and this does.
    turn: tokio::sync::Mutex<()>,
    ledger: Mutex<Ledger>,
    released: Notify,
    workers: Arc<Semaphore>,
    /// Room for passes: see [`Self::job`].
    jobs: Arc<Semaphore>,
}

impl Budget {
    pub fn new(limits: Limits) -> Arc<Self> {
        let (turn, ledger, released) = Default::default();
        let [workers, jobs] = [1, ROOM].map(|times| Arc::new(Semaphore::new(times * limits.workers)));
        Arc::new(Self { limits: Mutex::new((limits, limits.pacer())), turn, ledger, released, workers, jobs })
    }

    pub fn limits(&self) -> Limits {
        self.limits.lock().0
    }

    pub fn set_limits(&self, limits: Limits) {
        let old = self.limits();
        if old == limits {
            return;
        }
        *self.limits.lock() = (limits, limits.pacer());
        for (times, semaphore) in [(1, self.workers.clone()), (ROOM, self.jobs.clone())] {
            semaphore.add_permits(times * limits.workers.saturating_sub(old.workers));
            let surplus = times * old.workers.saturating_sub(limits.workers);
            let busy = surplus - semaphore.forget_permits(surplus);
            tokio::spawn(
                async move { semaphore.acquire_many_owned(busy as u32).await.map(OwnedSemaphorePermit::forget) },
            );
        }
        self.released.notify_one();
    }

    /// Waits until `ids` may be read. The caller must hold no ticket and no worker, or two callers could wait for each
    /// other.
    pub async fn reserve(self: &Arc<Self>, ids: usize) -> Ticket {
        let _turn = self.turn.lock().await;
        let mut unpaced = ids;
        while unpaced > 0 {
            let (limits, pacer) = self.limits.lock().clone();
            let step = unpaced.min(limits.burst());
            match pacer.check_n(positive(step)) {
                Ok(Err(not_yet)) => tokio::time::sleep(not_yet.wait_time_from(pacer.clock().now())).await,
                _ => unpaced -= step,
            }
        }
        loop {
            let Limits { rate, batch, .. } = self.limits();
            let Err(retry) = self.ledger.lock().reserve(ids, rate + batch, time::now()) else { break };
            let _ = tokio::time::timeout(time::duration(retry - time::now()), self.released.notified()).await;
        }
        Ticket { budget: self.clone(), left: ids }
    }

    pub async fn worker(&self) -> OwnedSemaphorePermit {
        self.workers.clone().acquire_owned().await.expect("the semaphore is never closed")
    }

    /// Two passes may be under way for each worker, so an urgent one never waits behind many. While queries are quick
    /// it is three, since a pass then spends most of its time with Redis.
    pub async fn job(&self, last_latency: Millis) -> OwnedSemaphorePermit {
        let share = ROOM / if last_latency < QUICK { 3 } else { 2 };
        self.jobs.clone().acquire_many_owned(share as u32).await.expect("the semaphore is never closed")
    }
}

/// The right to read some ids.
pub struct Ticket {
    budget: Arc<Budget>,
    left: usize,
}

impl Ticket {
    pub fn left(&self) -> usize {
        self.left
    }

    /// Call it once the query has returned, successfully or not.
    pub fn spend(&mut self, ids: usize) {
        self.left -= ids;
        self.budget.ledger.lock().spend(ids, time::now());
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.budget.ledger.lock().reserved -= self.left;
        self.budget.released.notify_one();
    }
}
