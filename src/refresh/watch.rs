//! A cache's loop of work that needs only Redis: timers, switches, extensions without a read, and looks.
//!
//! It never waits for a worker, so keys stay alive while every query hangs.

use std::sync::atomic::Ordering::Relaxed;

use super::decide::{self, Standing, Wanted};
use super::write::{Aim, seen};
use super::{Counter, Keeper};
use crate::cache::{Applied, CacheError, Expiry, Fence, Keys};
use crate::scheduler::{Item, Probe, Rescued, Seen};
use crate::time::{self, Millis, SECOND};

const SWEEP_STEP: Millis = SECOND / 4;
/// Notices that come in a stream are looked at together.
const GATHER: Millis = 2;
const CHUNK: usize = 2000;

impl Keeper {
    pub(super) async fn watch(&self) {
        let (mut sweep_at, mut surveyed_at) = (0, 0);
        loop {
            let now = time::now();
            self.heartbeat.store(now, Relaxed);
            self.switch_some().await;
            let (next_timer, is_switching, rescues, probes) = {
                let (mut agenda, now) = (self.agenda(), time::now());
                let (next_timer, is_switching) = (agenda.tick(now), agenda.is_switching());
                if agenda.urgency().is_some() {
                    self.station.wake.notify_one();
                }
                let probes = if is_switching { Vec::new() } else { agenda.take_probes(self.look_size()) };
                (next_timer, is_switching, agenda.take_rescues(self.most_keys().min(CHUNK), now), probes)
            };
            let mut is_answering = self.rescue(rescues).await && self.look(&probes).await.is_ok();
            if now >= sweep_at && !is_switching {
                sweep_at = now + SWEEP_STEP;
                match self.sweep().await {
                    // Without tracking, this is how a flush or a restart shows.
                    Ok(lost) if lost > 0.1 && now - surveyed_at > SECOND => {
                        self.agenda().survey();
                        surveyed_at = now;
                    }
                    result => is_answering &= result.is_ok(),
                }
            }
            if !is_answering {
                time::sleep(SECOND / 10).await;
            } else if !self.agenda().has_chores() {
                let _ =
                    tokio::time::timeout(time::duration(next_timer.min(sweep_at) - time::now()), self.wake.notified())
                        .await;
                time::sleep(GATHER).await;
            }
        }
    }

    fn look_size(&self) -> usize {
        if self.cache.style.envelope.is_some() { self.most_keys().min(CHUNK) } else { CHUNK }
    }

    /// Looks at the next stretch of keys, and returns the share of them that has gone. With tracking this is only a
    /// safety net. Without, it covers 50,000 keys a second, and any list within ten seconds.
    async fn sweep(&self) -> Result<f64, CacheError> {
        let slots = self.agenda().slots() as usize;
        let each_second = if self.agenda().is_tracked() { (slots / 600).max(2000) } else { (slots / 10).max(50_000) };
        let mut left = (each_second * SWEEP_STEP as usize / 1000).min(slots);
        let mut lost: f64 = 0.0;
        while left > 0 {
            let step = left.min(self.look_size());
            let probes = self.agenda().take_sweep(step);
            lost = lost.max(self.look(&probes).await?);
            left -= step;
        }
        Ok(lost)
    }

    async fn look(&self, probes: &[Probe]) -> Result<f64, CacheError> {
        if probes.is_empty() {
            return Ok(0.0);
        }
        let keys = Keys::render(&self.cache.key, probes.iter().map(|probe| &probe.id));
        let found = self.deadlines(&keys.all()).await.inspect_err(|_| self.agenda().not_looked(probes))?;
        Ok(self.edit().looked(probes, &found, time::now()))
    }

    /// When readers will find each key expired. A logical expiry is in the value, so only then is that read.
    async fn deadlines(&self, keys: &[&str]) -> Result<Vec<Option<(Seen, Expiry)>>, CacheError> {
        Ok(match self.cache.style.envelope {
            None => self
                .redis
                .expiries(keys)
                .await?
                .into_iter()
                .map(|expiry| expiry.map(|expiry| (seen(expiry, None), expiry)))
                .collect(),
            Some(_) => self
                .observe(keys)
                .await?
                .iter()
                .map(|found| found.as_ref().map(|found| (self.understand(found).seen(), found.expiry)))
                .collect(),
        })
    }

    /// Extends keys that still hold their confirmed value, up to `max_stale`. Says whether Redis answered.
    async fn rescue(&self, items: Vec<Item>) -> bool {
        if items.is_empty() {
            return true;
        }
        let mut results: Vec<Rescued> = items.iter().map(|_| Rescued::Retry).collect();
        let is_answering = self.try_rescue(&items, &mut results).await.is_ok_and(|all_answered| all_answered);
        self.edit().rescued(&items, results, time::now());
        is_answering
    }

    async fn try_rescue(&self, items: &[Item], results: &mut [Rescued]) -> Result<bool, CacheError> {
        let keys = Keys::render(&self.cache.key, items.iter().map(|item| &item.id));
        let observed = self.observe(&keys.all()).await?;
        let found: Vec<_> = observed
            .iter()
            .enumerate()
            .filter_map(|(index, observation)| Some((index, self.understand(observation.as_ref()?))))
            .collect();
        let (timing, now) = (&self.cache.timing, time::now());
        let (mut plans, mut ops) = (Vec::new(), Vec::new());
        for (index, found) in &found {
            let (item, observed) = (&items[*index], found.observation.expiry);
            let Some(held) = found.own().filter(|_| found.digest() == item.digest && !observed.may_be_provisional(now))
            else {
                results[*index] = Rescued::Declined(found.seen());
                continue;
            };
            let target = decide::target(timing, &item.terms, &item.id, item.is_marker, fastrand::f64(), now)
                .min(timing.stale_at(item.is_marker, item.read_at));
            let wanted = if item.is_marker { Wanted::Marker } else { Wanted::Row };
            let aim = Aim::lasting(Standing::Same, wanted, &held.data, target);
            match self.plan(found, &aim, || found.observation.fence(), now) {
                (planned, Some(op)) => {
                    plans.push((*index, planned, observed.stamp));
                    ops.push((keys.get(*index), op));
                }
                (_, None) => {
                    results[*index] =
                        Rescued::Extended { seen: found.seen(), carried: Some((observed.stamp, observed, None)) }
                }
            }
        }
        for (((index, planned, from), (_, op)), applied) in
            plans.into_iter().zip(&ops).zip(self.redis.commit(&ops, self.kind()).await?)
        {
            let (expiry, carried) = match applied {
                Some(Applied::Done) => (planned.expiry, Some((from, planned.expiry, op.value().map(Fence::sha)))),
                Some(Applied::Moved(stamp)) => (Expiry { stamp, ..planned.expiry }, None),
                _ => continue,
            };
            self.bump(Counter::Rescued);
            results[index] = Rescued::Extended { seen: seen(expiry, planned.logical), carried };
        }
        Ok(found.len() == items.len())
    }
}
