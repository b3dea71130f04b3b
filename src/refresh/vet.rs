//! Gathers what the [`Guard`](super::Guard) asks for before a batch may commit.

use jiff::Timestamp;

use super::guard::{Evidence, SIZEABLE, Verdict};
use super::load::{Depth, Loaded};
use super::{Failure, Keeper, Reader};
use crate::cache::Keys;
use crate::key::Id;
use crate::time;

const LIVE_SAMPLE: usize = 200;

impl Keeper {
    /// Samples the values that are live anywhere in the cache, and not only in this batch: the hottest keys may be
    /// absent while the rest show that the application writes another format.
    pub(super) async fn vet_values(&self, batch_has_foreign: bool) -> Result<(), Failure> {
        let is_needed = || self.guard.lock().needs_vetting(batch_has_foreign, time::now());
        if !is_needed() {
            return Ok(());
        }
        let _one_at_a_time = self.vetting.lock().await;
        if !is_needed() {
            return Ok(());
        }
        let (encoder, sample) = (self.encoder()?, self.sample());
        let (mut live, mut foreign, mut example) = (0, 0, String::new());
        let parts = self.agenda().slots().div_ceil(4000);
        // Looking for a million keys in vain would delay the hottest one's fill.
        let parts = if parts > 1 && self.redis.is_empty().await { 0 } else { parts };
        for part in 0..parts {
            let candidates = self.agenda().possibly_present(part, parts);
            let keys = Keys::render(&self.cache.key, candidates.iter().map(|(id, _)| id));
            let keys = keys.all();
            if keys.is_empty() || !self.redis.holds_any(&keys).await? {
                continue;
            }
            let expiries = self.redis.expiries(&keys).await?;
            let present: Vec<usize> =
                (0..keys.len()).filter(|&index| expiries[index].is_some_and(|expiry| !expiry.is_absent())).collect();
            let chosen: Vec<usize> =
                present.iter().copied().step_by(present.len().div_ceil(LIVE_SAMPLE).max(1)).collect();
            for chosen in chosen.chunks(self.most_keys()) {
                let observed = self.observe(&chosen.iter().map(|&index| keys[index]).collect::<Vec<_>>()).await?;
                for (&index, found) in chosen
                    .iter()
                    .zip(&observed)
                    .filter_map(|(index, observation)| Some((index, self.understand(observation.as_ref()?))))
                {
                    live += usize::from(found.held.is_some());
                    if let Err(reason) = found.compare(&encoder, None, candidates[index].1, sample.as_deref()) {
                        foreign += 1;
                        example = format!("{}: {reason}", keys[index]);
                    }
                }
            }
            if live >= LIVE_SAMPLE / 2 {
                break;
            }
        }
        self.guard.lock().vetted(live, foreign, &example, time::now());
        Ok(())
    }

    /// Fails with [`Failure::Held`] unless the batch with these ids and this evidence may commit.
    pub(super) async fn vet_rows(
        &self,
        reader: &mut Reader<'_>,
        batch: &[&str],
        mut evidence: Evidence,
    ) -> Result<(), Failure> {
        let vanished = self.guard.lock().hold.as_ref().map(|hold| hold.witnesses.clone()).unwrap_or_default();
        if !vanished.is_empty() {
            let loaded = self.load(reader, &vanished, Timestamp::now(), Depth::Whole).await?;
            self.guard
                .lock()
                .witnesses_returned(loaded.iter().filter(|loaded| matches!(loaded, Loaded::Row { .. })).count());
        }
        let (mut heard, mut read) = (Vec::new(), Vec::new());
        loop {
            let verdict = self.guard.lock().weigh(&evidence, &heard, time::now());
            let cached = match verdict {
                Verdict::Commit => return Ok(()),
                Verdict::Held => return Err(Failure::Held),
                Verdict::CallWitnesses { cached } => cached,
            };
            let mut witnesses = self
                .agenda()
                .witnesses(if cached { 2 * SIZEABLE } else { reader.batch().clamp(2 * SIZEABLE, 200) }, cached);
            witnesses.retain(|id| !read.contains(id) && !batch.contains(&id.as_str()));
            for (id, loaded) in
                witnesses.iter().zip(self.load(reader, &witnesses, Timestamp::now(), Depth::Whole).await?)
            {
                if !matches!(loaded, Loaded::Failed { .. }) {
                    evidence.add(id, loaded != Loaded::Missing, !cached, cached);
                }
            }
            read.extend(witnesses);
            heard.push(cached);
        }
    }
}

impl Evidence {
    pub(super) fn add(&mut self, id: &Id, is_found: bool, is_expected: bool, is_cached: bool) {
        self.found += usize::from(is_found);
        self.missing += usize::from(is_expected && !is_found);
        self.cached += usize::from(is_cached);
        self.vanished.extend((is_cached && !is_found).then(|| id.clone()));
    }
}
