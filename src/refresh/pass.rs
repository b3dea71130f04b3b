//! One pass over a batch: observe, load, commit. Values that had to be written provisionally go round once more.
//!
//! The application commits before it deletes. So if a key is still as it was observed before the load, no invalidation
//! has come since, and if a provisional value is still there after the second load, that load saw every commit whose
//! delete it could have missed.

use std::sync::atomic::Ordering::Relaxed;

use jiff::Timestamp;

use super::decide::{self, Action, Standing, Wanted};
use super::guard::Evidence;
use super::load::{Depth, Loaded};
use super::write::{Aim, Found, Planned, seen};
use super::{Counter, Failure, Keeper, Reader};
use crate::cache::{Applied, Content, Fence, Keys, Observation};
use crate::key::Id;
use crate::scheduler::{Change, Confirmed, Item, Outcome, Setback, Terms};
use crate::source::Lag;
use crate::time::{self, Millis};
use crate::value;

const QUICK: Millis = 100;

/// A key on its way through a pass.
pub(super) struct Subject {
    /// Into the batch.
    pub index: usize,
    pub observation: Observation,
    /// After a provisional write: the least expiry that its confirmation must give, and what it did.
    confirming: Option<(Millis, Change)>,
}

struct Pass<'a> {
    keeper: &'a Keeper,
    items: &'a [Item],
    keys: &'a Keys,
    outcomes: &'a mut [Outcome],
    evidence: Evidence,
}

/// A subject with all that one round has learnt of it.
struct Judged<'a> {
    subject: &'a Subject,
    found: Found<'a>,
    standing: Standing,
    /// The row's data and version, or None if there is no row.
    row: Option<(&'a [u8], u32)>,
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
        let mut subjects = self.subjects(&keys, rest.into_iter(), outcomes).await?;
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
        let loaded = self.load(reader, subjects, &found).await?;
        keeper.load_time.store(time::now() - read_at, Relaxed);
        let judged = self.judge(subjects, found, &loaded, read_at)?;
        if first.confirming.is_none() {
            keeper.vet_values(judged.iter().any(|key| key.standing == Standing::Foreign)).await?;
            keeper.vet_rows(reader, &self.ids(subjects.iter()), std::mem::take(&mut self.evidence)).await?;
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

    fn ids<'s>(&self, subjects: impl Iterator<Item = &'s Subject>) -> Vec<Id> {
        subjects.map(|subject| self.items[subject.index].id.clone()).collect()
    }

    /// None stands for a row whose version shows that Redis still holds it.
    async fn load(
        &self,
        reader: &mut Reader<'_>,
        subjects: &[Subject],
        found: &[Found<'_>],
    ) -> Result<Vec<Option<Loaded>>, Failure> {
        let (keeper, instant, now) = (self.keeper, Timestamp::now(), time::now());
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
        let ids = |positions: &[usize]| self.ids(positions.iter().map(|&position| &subjects[position]));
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
                None => (Some((&[][..], item.version)), Ok(Standing::Same)),
                Some(Loaded::Row { data, version }) => {
                    (Some((&data[..], *version)), found.compare(&encoder, Some(data), item.digest, None))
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

    fn wanted(&self, key: &Judged, terms: &Terms, now: Millis) -> Wanted {
        let cache = &self.keeper.cache;
        let admitted = || {
            self.keeper.markers.lock().admit(
                &self.items[key.subject.index].id,
                now + cache.timing.null_ttl,
                cache.max_sampled_markers as usize,
                now,
            )
        };
        match key.row {
            Some(_) => Wanted::Row,
            // The row went between the two reads. Whether a marker may follow is for the guard to say, in a new pass.
            None if key.subject.confirming.is_some() && key.standing == Standing::Differs => Wanted::Nothing,
            None if cache.style.marker.is_some() && (terms.listed || admitted()) => Wanted::Marker,
            None => Wanted::Nothing,
        }
    }

    async fn commit(&mut self, judged: &[Judged<'_>], read_at: Millis) -> Result<Vec<Subject>, Failure> {
        let (keeper, now) = (self.keeper, time::now());
        let terms = keeper.terms_for_writing(judged.iter().map(|key| &self.items[key.subject.index]), read_at);
        let marker = keeper.cache.style.marker_data().unwrap_or_default();
        let (mut plans, mut ops) = (Vec::with_capacity(judged.len()), Vec::with_capacity(judged.len()));
        for (key, terms) in judged.iter().zip(terms).filter(|(key, _)| key.standing != Standing::Foreign) {
            let (item, Some(terms)) = (&self.items[key.subject.index], terms) else { continue };
            let wanted = self.wanted(key, &terms, now);
            let data = match (key.standing, key.found.own(), key.row) {
                (Standing::Same, Some(held), _) => &held.data,
                (.., Some((data, _))) => data,
                _ => &marker[..],
            };
            let aim = Aim {
                standing: key.standing,
                wanted,
                data,
                target: decide::target(
                    &keeper.cache.timing,
                    &terms,
                    &item.id,
                    wanted != Wanted::Row,
                    fastrand::f64(),
                    now,
                ),
                confirming: key.subject.confirming.map(|(least, _)| least),
                is_sliding: item.is_sliding,
                load_time: now - read_at,
            };
            let (planned, op) = keeper.plan(&key.found, &aim, || key.subject.observation.fence(), now);
            plans.push((key, aim, planned, op.is_some()));
            if let Some(op) = op {
                // If the reply is lost, nobody knows what Redis holds.
                if op.value().is_some() {
                    self.outcomes[key.subject.index] = Outcome::Again(Setback::Unconfirmed);
                }
                ops.push((self.keys.get(key.subject.index), op));
            }
        }

        let results = keeper.redis.commit(&ops, keeper.kind()).await?;
        let (mut results, mut provisional, mut changed) = (ops.iter().zip(results), Vec::new(), Vec::new());
        for (key, aim, planned, has_op) in plans {
            let (value, applied) = if has_op {
                results.next().map_or((None, None), |((_, op), applied)| (op.value(), applied))
            } else {
                (None, Some(Applied::Done))
            };
            let index = key.subject.index;
            match (planned.action, applied) {
                (Action::Provisional { then, .. }, Some(Applied::Done)) => {
                    let observation = Observation {
                        content: Content::Stored(value.unwrap_or_default().to_vec()),
                        expiry: planned.expiry,
                    };
                    provisional.push(Subject { index, observation, confirming: Some((then, change(key))) });
                }
                (_, Some(applied)) => {
                    self.outcomes[index] = self.outcome(key, &aim, planned, applied, value, read_at);
                    let is_change = matches!(
                        self.outcomes[index],
                        Outcome::Confirmed(Confirmed { change: Change::Filled | Change::Replaced, .. })
                    );
                    changed.extend(
                        (is_change || (planned.action, applied) == (Action::Delete, Applied::Done))
                            .then_some(&self.items[index].id),
                    );
                }
                (_, None) if self.outcomes[index] == Outcome::Deferred => {
                    self.outcomes[index] = Outcome::Again(Setback::Unreachable)
                }
                (_, None) => {}
            }
        }
        keeper.announce(&changed).await;
        Ok(provisional)
    }

    fn outcome(
        &self,
        key: &Judged,
        aim: &Aim,
        planned: Planned,
        applied: Applied,
        value: Option<&[u8]>,
        read_at: Millis,
    ) -> Outcome {
        let keeper = self.keeper;
        let setback = |counter, setback| {
            keeper.bump(counter);
            Outcome::Again(setback)
        };
        let (expiry, change) = match applied {
            Applied::Changed => return setback(Counter::Fenced, Setback::Changed),
            Applied::ExpiryMoved => return setback(Counter::Fenced, Setback::ExpiryMoved),
            Applied::Full => return setback(Counter::Refused, Setback::Full),
            Applied::Done => (planned.expiry, change(key)),
            Applied::Moved(stamp) => (
                crate::cache::Expiry { stamp, ..planned.expiry },
                if change(key) == Change::None { Change::Moved } else { change(key) },
            ),
        };
        match (planned.action, change) {
            (Action::Leave, _) => {}
            (Action::Delete, _) => keeper.bump(Counter::Deleted),
            (_, Change::Filled) => keeper.bump(Counter::Filled),
            (_, Change::Replaced) => keeper.bump(Counter::Replaced),
            _ => keeper.bump(Counter::Extended),
        }
        match aim.wanted {
            Wanted::Nothing if key.subject.confirming.is_some() => Outcome::Again(Setback::Changed),
            Wanted::Nothing => Outcome::NoRow { read_at },
            wanted => Outcome::Confirmed(Confirmed {
                digest: value::digest(aim.data),
                version: key.row.map_or(0, |(_, version)| version),
                is_marker: wanted == Wanted::Marker,
                read_at,
                seen: seen(expiry, planned.logical),
                change,
                // An extension that fell back on the value may have found nothing to do.
                writes: u8::from(planned.action != Action::Leave && expiry == planned.expiry)
                    + u8::from(key.subject.confirming.is_some()),
                carried: (change == Change::None && key.subject.confirming.is_none())
                    .then(|| (key.subject.observation.expiry.stamp, expiry, value.map(Fence::sha))),
            }),
        }
    }
}

/// What the pass does to a key, over both rounds.
fn change(key: &Judged) -> Change {
    match (key.subject.confirming, key.standing) {
        (Some((_, first @ (Change::Filled | Change::Replaced))), _) => first,
        (_, Standing::Absent) => Change::Filled,
        (_, Standing::Differs) => Change::Replaced,
        _ => Change::None,
    }
}
