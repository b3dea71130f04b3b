//! The short way to renew a key whose version has not moved, while Redis reports every change.
//!
//! With no report since its last confirmation, the key holds what was confirmed, so that stands in for the observation.
//! An extension is still fenced on the expiry, which any rewrite moves.

use jiff::Timestamp;

use super::decide::{self, Standing, Wanted};
use super::guard::Evidence;
use super::load::{Depth, Loaded};
use super::write::{Aim, Found, seen};
use super::{Counter, Failure, Keeper, Reader};
use crate::cache::{Applied, Content, Keys, Kind, Observation};
use crate::scheduler::{Change, Confirmed, Item, Outcome};
use crate::time;

impl Keeper {
    /// A collection is often changed in place, and a logical expiry is in the value, so those are always observed.
    pub(super) fn is_vouched(&self, item: &Item) -> bool {
        item.vouched.is_some() && self.kind() == Kind::String && self.cache.style.envelope.is_none()
    }

    /// Gives an outcome to each key that it renews, and returns what those showed. The rest take the ordinary pass.
    pub(super) async fn renew_vouched(
        &self,
        reader: &mut Reader<'_>,
        items: &[Item],
        keys: &Keys,
        outcomes: &mut [Outcome],
    ) -> Result<Evidence, Failure> {
        let (mut evidence, read_at) = (Evidence::default(), time::now());
        let mut vouched: Vec<usize> = (0..items.len()).filter(|&index| self.is_vouched(&items[index])).collect();
        if vouched.is_empty() || self.guard.lock().hold.is_some() {
            return Ok(evidence);
        }
        let ids: Vec<&str> = vouched.iter().map(|&index| items[index].id.as_str()).collect();
        let mut loaded = self.load(reader, &ids, Timestamp::now(), Depth::VersionOnly).await?.into_iter();
        reader.release();
        vouched.retain(
            |&index| matches!(loaded.next(), Some(Loaded::Row { version, .. }) if version == items[index].version),
        );

        let (now, terms) = (time::now(), self.terms_for_writing(vouched.iter().map(|&index| &items[index]), read_at));
        let unread = |index: &usize| Some(Observation { content: Content::Absent, expiry: items[*index].vouched? });
        let observations: Vec<Observation> = vouched.iter().filter_map(unread).collect();
        let (mut plans, mut ops) = (Vec::with_capacity(vouched.len()), Vec::with_capacity(vouched.len()));
        for ((&index, observation), terms) in vouched.iter().zip(&observations).zip(terms) {
            let Some(terms) = terms else { continue };
            let target = decide::target(&self.cache.timing, &terms, &items[index].id, false, fastrand::f64(), now);
            let (planned, op) = self.plan(
                &Found { observation, held: None },
                &Aim::lasting(Standing::Same, Wanted::Row, &[], target),
                || observation.fence(),
                now,
            );
            plans.push((index, observation.expiry.stamp, planned.expiry, op.is_some()));
            ops.extend(op.map(|op| (keys.get(index), op)));
        }
        let mut results = self.redis.commit(&ops, self.kind()).await?.into_iter();
        for (index, from, expiry, is_written) in plans {
            let item = &items[index];
            let Some(digest) = item.digest.filter(|_| !is_written || results.next() == Some(Some(Applied::Done)))
            else {
                continue;
            };
            if is_written {
                self.bump(Counter::Extended);
            }
            evidence.add(&item.id, true, false, item.is_expected_to_last());
            outcomes[index] = Outcome::Confirmed(Confirmed {
                digest,
                version: item.version,
                is_marker: false,
                read_at,
                seen: seen(expiry, None),
                change: Change::None,
                writes: is_written.into(),
                carried: Some((from, expiry, None)),
            });
        }
        Ok(evidence)
    }
}
