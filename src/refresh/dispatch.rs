//! A source's queue of jobs.
//!
//! A job is cut only when the bounded pool has room for it, so it is always of the most urgent keys, and keys that do not
//! fit wait in their lanes and are never dropped.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio_util::task::TaskTracker;

use super::{Keeper, Reader, Station};
use crate::scheduler::{Batch, Lane, Outcome};
use crate::time::{self, Millis, NEVER};

impl Station {
    /// Runs until it is dropped. Passes are spawned on `passes`, so that a shutdown can wait for them.
    pub async fn dispatch(self: Arc<Self>, passes: TaskTracker) {
        loop {
            self.blocked_since.store(time::now(), Relaxed);
            let room = self.budget.job(self.traffic().last_latency).await;
            self.blocked_since.store(NEVER, Relaxed);
            let (keeper, batch) = loop {
                match self.next_job(time::now()) {
                    Ok(job) => break job,
                    Err(retry) => {
                        _ = tokio::time::timeout(time::duration(retry - time::now()), self.wake.notified()).await
                    }
                }
            };
            self.blocked_since.store(time::now(), Relaxed);
            // A fill's confirming read is paid for in advance, so that it can follow at once.
            let ticket =
                self.budget.reserve(batch.items.len() + batch.items.iter().filter(|item| item.is_absent).count()).await;
            let station = self.clone();
            passes.spawn(async move {
                let (mut reader, mut outcomes) =
                    (Reader::new(&station).with_ticket(ticket), vec![Outcome::Deferred; batch.items.len()]);
                let result = match batch.lane {
                    Lane::Stage => keeper.stage(&mut reader, &batch.items, &mut outcomes).await,
                    _ => keeper.pass(&mut reader, &batch.items, &mut outcomes).await,
                };
                drop(reader);
                station.breaker.lock().abandon(time::now());
                // The failure is recorded while the agenda is locked, so the keys cannot be taken again before its rest.
                let mut agenda = keeper.edit();
                agenda.finish(batch, outcomes, time::now());
                keeper.record(result);
                drop((agenda, room));
            });
        }
    }

    /// The most urgent batch of any cache, or else when to look again.
    fn next_job(&self, now: Millis) -> Result<(Arc<Keeper>, Batch), Millis> {
        let allowed_at = if self.is_paused() { NEVER } else { self.breaker.lock().next_at() };
        if now < allowed_at {
            return Err(allowed_at);
        }
        let mut keepers = self.keepers.lock();
        keepers.retain(|keeper| keeper.upgrade().is_some_and(|keeper| !keeper.retired.is_cancelled()));
        let (mut best, mut retry) = (None, NEVER);
        for keeper in keepers.iter().filter_map(std::sync::Weak::upgrade) {
            let Some(urgency) = keeper.agenda().urgency() else { continue };
            let resume_at = keeper.streak.lock().resume_at;
            if now < resume_at {
                retry = retry.min(resume_at);
            } else if best.as_ref().is_none_or(|(most_urgent, _)| urgency < *most_urgent) {
                best = Some((urgency, keeper));
            }
        }
        let (_, keeper) = best.ok_or(retry)?;
        let batch = keeper.edit().take(self.budget.limits().batch.min(keeper.most_keys()), now).ok_or(now)?;
        self.breaker.lock().start(2 * self.source().settings.timeout, now);
        keeper.streak.lock().start(now + self.source().settings.timeout);
        Ok((keeper, batch))
    }
}
