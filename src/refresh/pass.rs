//! One pass over a batch: observe, load, commit. Values that had to be written provisionally go round once more.
//!
//! The application commits before it deletes. So if a key is still as it was observed before the load, no invalidation
//! has come since, and if a provisional value is still there after the second load, that load saw every commit whose
//! delete it could have missed.

use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use jiff::Timestamp;

use super::budget::QUICK;
use super::decide::Standing;
use super::guard::Evidence;
use super::load::{Depth, Loaded};
use super::write::Found;
use super::{Failure, Keeper, Reader};
use crate::cache::{Content, Keys, Observation};
use crate::scheduler::{Change, Item, Outcome, Setback};
use crate::source::Lag;
use crate::time::{self, Millis};

/// The data of a row of which only the version was read.
static UNREAD: Bytes = Bytes::new();

/// A key on its way through a pass.
pub(super) struct Subject {
    /// Into the batch.
    pub index: usize,
    pub observation: Observation,
    /// After a provisional write: the least expiry that its confirmation must give, and what it did.
    pub confirming: Option<(Millis, Change)>,
}

pub(super) struct Pass<'a> {
    pub keeper: &'a Keeper,
    pub items: &'a [Item],
    pub keys: &'a Keys,
    pub outcomes: &'a mut [Outcome],
    evidence: Evidence,
}

/// A subject with all that one round has learnt of it.
pub(super) struct Judged<'a> {
    pub subject: &'a Subject,
    pub found: Found<'a>,
    pub standing: Standing,
    /// The row's data and version, or None if there is no row.
    pub row: Option<(&'a Bytes, u32)>,
}

impl Keeper {
    /// Fills in `outcomes` as far as it gets.
    pub(super) async fn pass(
        &self,
        reader: &mut Reader<'_>,
        items: &[Item],
        outcomes: &mut [Outcome],
    ) -> Result<(), Failure> {
        self.check_lag(reader).await?;
        let keys = Keys::render(&self.cache.key, items.iter().map(|item| &item.id));
        let evidence = self.renew_vouched(reader, items, &keys, outcomes).await?;
        let rest: Vec<usize> = (0..items.len()).filter(|&index| outcomes[index] == Outcome::Deferred).collect();
        let mut subjects = match self.presume_absent(items, &keys, &rest).await {
            Some(subjects) => subjects,
            None => self.subjects(&keys, rest.into_iter(), outcomes).await?,
        };
        let locks = self.take_locks(items, &keys, &mut subjects, outcomes).await?;
        let mut pass = Pass { keeper: self, items, keys: &keys, outcomes, evidence };
        let rounds = async {
            let provisional = pass.round(reader, &subjects).await?;
            pass.round(reader, &provisional).await.map(drop)
        };
        self.holding(locks, rounds).await
    }

    pub(super) async fn check_lag(&self, reader: &mut Reader<'_>) -> Result<(), Failure> {
        match reader.lag(self.cache.timing.settle).await? {
            Lag::Behind(lag) if lag > self.cache.timing.settle => Err(Failure::Lagging(lag)),
            _ => Ok(()),
        }
    }

    /// Keys that were all seen absent need no second look, if a sample of them still is. A fill applies only to an
    /// absent key, so one that has come since goes round again. That takes a fill for each key, with a row or without.
    async fn presume_absent(&self, items: &[Item], keys: &Keys, indexes: &[usize]) -> Option<Vec<Subject>> {
        let saw_all_absent = self.guard.lock().saw_all_absent;
        let qualifies = |item: &Item| item.terms.listed && (item.is_absent || (saw_all_absent && !item.is_present));
        let has_marker = self.cache.style.marker.is_some();
        if !has_marker || self.cache.lock.is_some() || !indexes.iter().all(|&index| qualifies(&items[index])) {
            return None;
        }
        let expiries =
            self.redis.presume_absent(&indexes.iter().map(|&index| keys.get(index)).collect::<Vec<_>>()).await?;
        let subject = |(&index, expiry)| Subject {
            index,
            observation: Observation { content: Content::Absent, expiry },
            confirming: None,
        };
        Some(indexes.iter().zip(expiries).map(subject).collect())
    }

    /// Observes the keys at `indexes`.
    pub(super) async fn subjects(
        &self,
        keys: &Keys,
        indexes: impl Iterator<Item = usize> + Clone,
        outcomes: &mut [Outcome],
    ) -> Result<Vec<Subject>, Failure> {
        let observed = self.observe(&indexes.clone().map(|index| keys.get(index)).collect::<Vec<_>>()).await?;
        let subject = |(index, observation): (usize, Option<Observation>)| {
            if observation.is_none() {
                outcomes[index] = Outcome::Again(Setback::Unreachable);
            }
            Some(Subject { index, observation: observation?, confirming: None })
        };
        Ok(indexes.zip(observed).filter_map(subject).collect())
    }
}

impl Pass<'_> {
    /// Returns the keys that it wrote provisionally.
    async fn round(&mut self, reader: &mut Reader<'_>, subjects: &[Subject]) -> Result<Vec<Subject>, Failure> {
        let (keeper, Some(first)) = (self.keeper, subjects.first()) else { return Ok(Vec::new()) };
        let found: Vec<Found> = subjects.iter().map(|subject| keeper.understand(&subject.observation)).collect();
        let read_at = time::now();
        let ids: Vec<&str> = subjects.iter().map(|subject| self.items[subject.index].id.as_str()).collect();
        let loaded = self.load(reader, subjects, &ids, &found).await?;
        keeper.load_time.store(time::now() - read_at, Relaxed);
        let judged = self.judge(subjects, found, &loaded, read_at)?;
        if first.confirming.is_none() {
            keeper.vet_values(judged.iter().any(|key| key.standing == Standing::Foreign)).await?;
            keeper.vet_rows(reader, &ids, std::mem::take(&mut self.evidence)).await?;
        }
        // The confirming read must not have to wait for budget. Without one, the worker is free to go.
        let is_provisional = |key: &&Judged| {
            key.subject.confirming.is_none()
                && (key.standing == Standing::Absent || self.items[key.subject.index].is_sliding)
        };
        match judged
            .iter()
            .filter(is_provisional)
            .filter(|key| key.row.is_some() || keeper.cache.style.marker.is_some())
            .count()
        {
            0 => reader.release(),
            count => reader.afford(count).await,
        }
        // While queries are quick, so is the wait for a worker, and another batch can read while Redis takes this one.
        if time::now() - read_at < QUICK {
            reader.lend_worker();
        }
        self.commit(&judged, read_at).await
    }

    /// None stands for a row whose version shows that Redis still holds it.
    async fn load(
        &self,
        reader: &mut Reader<'_>,
        subjects: &[Subject],
        ids: &[&str],
        found: &[Found<'_>],
    ) -> Result<Vec<Option<Loaded>>, Failure> {
        let (keeper, instant, now) = (self.keeper, Timestamp::now(), time::now());
        if keeper.cache.version.is_none() {
            return Ok(keeper.load(reader, ids, instant, Depth::Whole).await?.into_iter().map(Some).collect());
        }
        let item = |position: usize| &self.items[subjects[position].index];
        // Only a read of the whole row confirms a provisional value.
        let version_will_do = |&position: &usize| {
            let Subject { observation, confirming, .. } = &subjects[position];
            item(position).version != 0
                && !keeper.is_vouched(item(position))
                && confirming.is_none()
                && !observation.expiry.may_be_provisional(now)
                && found[position].digest() == item(position).digest
        };
        let (by_version, mut whole): (Vec<usize>, Vec<usize>) = (0..subjects.len()).partition(version_will_do);
        let ids = |positions: &[usize]| positions.iter().map(|&position| ids[position]).collect::<Vec<_>>();
        for (&position, loaded) in
            by_version.iter().zip(keeper.load(reader, &ids(&by_version), instant, Depth::VersionOnly).await?)
        {
            if !matches!(loaded, Loaded::Row { version, .. } if version == item(position).version) {
                whole.push(position);
            }
        }
        let mut results = vec![None; subjects.len()];
        for (&position, loaded) in whole.iter().zip(keeper.load(reader, &ids(&whole), instant, Depth::Whole).await?) {
            results[position] = Some(loaded);
        }
        Ok(results)
    }

    fn judge<'a>(
        &mut self,
        subjects: &'a [Subject],
        found: Vec<Found<'a>>,
        loaded: &'a [Option<Loaded>],
        read_at: Millis,
    ) -> Result<Vec<Judged<'a>>, Failure> {
        let (encoder, sample) = (self.keeper.encoder()?, self.keeper.sample());
        let mut judged = Vec::with_capacity(subjects.len());
        for ((subject, found), loaded) in subjects.iter().zip(found).zip(loaded) {
            let item = &self.items[subject.index];
            let (row, compared) = match loaded {
                None => (Some((&UNREAD, item.version)), Ok(Standing::Same)),
                Some(Loaded::Row { data, version }) => {
                    (Some((data, *version)), found.compare(&encoder, Some(data), item.digest, None))
                }
                Some(Loaded::Missing) => (None, found.compare(&encoder, None, item.digest, sample.as_deref())),
                Some(Loaded::Failed { reason, is_outdated }) => {
                    let is_outdated = *is_outdated || subject.confirming.is_some();
                    self.outcomes[subject.index] = Outcome::Failed { reason: reason.clone(), is_outdated };
                    continue;
                }
            };
            let standing = compared.unwrap_or_else(|reason| {
                self.outcomes[subject.index] = Outcome::Foreign { reason, seen: found.seen(), read_at };
                Standing::Foreign
            });
            let holds_row = standing != Standing::Foreign && found.own().is_some_and(|held| !held.is_marker);
            let is_cached = holds_row && item.is_expected_to_last();
            self.evidence.add(&item.id, row.is_some(), item.terms.listed && !item.terms.is_early, is_cached);
            judged.push(Judged { subject, found, standing, row });
        }
        Ok(judged)
    }
}
