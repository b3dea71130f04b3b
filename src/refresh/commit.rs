//! The last step of a pass: each judged key's write, and what came of it.

use bytes::Bytes;

use super::decide::{self, Action, Standing, Wanted};
use super::pass::{Judged, Pass, Subject};
use super::write::{Aim, Planned, seen};
use super::{Counter, Failure};
use crate::cache::{Applied, Content, Expiry, Fence, Observation};
use crate::scheduler::{Change, Confirmed, Outcome, Setback, Terms};
use crate::time::{self, Millis};
use crate::value;

impl Pass<'_> {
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

    /// Returns the keys that it wrote provisionally.
    pub(super) async fn commit(&mut self, judged: &[Judged<'_>], read_at: Millis) -> Result<Vec<Subject>, Failure> {
        let (keeper, items, keys, now) = (self.keeper, self.items, self.keys, time::now());
        let terms = keeper.terms_for_writing(judged.iter().map(|key| &items[key.subject.index]), read_at);
        let marker = keeper.cache.style.marker_data().unwrap_or_default();
        let (mut plans, mut ops) = (Vec::with_capacity(judged.len()), Vec::with_capacity(judged.len()));
        for (key, terms) in judged.iter().zip(&terms).filter(|(key, _)| key.standing != Standing::Foreign) {
            let Some(terms) = terms else { continue };
            let aim = self.aim(key, terms, &marker, read_at, now);
            let (planned, op) = keeper.plan(&key.found, &aim, || key.subject.observation.fence(), now);
            // If the reply is lost, nobody knows what Redis holds.
            if op.as_ref().is_some_and(|op| op.value().is_some()) {
                self.outcomes[key.subject.index] = Outcome::Again(Setback::Unconfirmed);
            }
            plans.push((key, aim, planned, op.is_some().then_some(ops.len())));
            ops.extend(op.map(|op| (keys.get(key.subject.index), op)));
        }

        let results = keeper.redis.commit(&ops, keeper.kind()).await?;
        let (mut provisional, mut changed) = (Vec::new(), Vec::new());
        for (key, aim, planned, op) in plans {
            let (value, applied) = op.map_or((None, Some(Applied::Done)), |op| (ops[op].1.value(), results[op]));
            let index = key.subject.index;
            match (planned.action, applied) {
                (Action::Provisional { then, .. }, Some(Applied::Done)) => {
                    let observation = Observation {
                        content: Content::Stored(owned(value.unwrap_or_default(), key)),
                        expiry: planned.expiry,
                    };
                    provisional.push(Subject { index, observation, confirming: Some((then, change(key))) });
                }
                (action, Some(applied)) => {
                    let outcome = self.outcome(key, &aim, planned, applied, value, read_at);
                    let is_new = matches!(
                        outcome,
                        Outcome::Confirmed(Confirmed { change: Change::Filled | Change::Replaced, .. })
                    );
                    let is_deleted = (action, applied) == (Action::Delete, Applied::Done);
                    changed.extend((is_new || is_deleted).then_some(&items[index].id));
                    self.outcomes[index] = outcome;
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

    fn aim<'a>(&self, key: &'a Judged, terms: &Terms, marker: &'a [u8], read_at: Millis, now: Millis) -> Aim<'a> {
        let (item, wanted) = (&self.items[key.subject.index], self.wanted(key, terms, now));
        let data = match (key.standing, key.found.own(), key.row) {
            (Standing::Same, Some(held), _) => &held.data[..],
            (.., Some((data, _))) => data,
            _ => marker,
        };
        let target =
            decide::target(&self.keeper.cache.timing, terms, &item.id, wanted != Wanted::Row, fastrand::f64(), now);
        let confirming = key.subject.confirming.map(|(least, _)| least);
        Aim {
            standing: key.standing,
            wanted,
            data,
            target,
            confirming,
            is_sliding: item.is_sliding,
            load_time: now - read_at,
        }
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
                Expiry { stamp, ..planned.expiry },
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

/// What was stored is usually the row's data itself, and then needs no copy.
fn owned(stored: &[u8], key: &Judged) -> Bytes {
    match key.row {
        Some((data, _)) if std::ptr::eq(&**data, stored) => data.clone(),
        _ => Bytes::copy_from_slice(stored),
    }
}
