//! Loading values ahead of a window's edge, and switching them in when it comes.

use bytes::Bytes;
use futures_util::{StreamExt, stream};

use super::decide::{self, Action, Standing, Wanted};
use super::keeper::BATCH_BYTES;
use super::load::{Depth, Loaded};
use super::write::{Aim, Found, seen};
use super::{Counter, Failure, Keeper, Reader};
use crate::cache::{Applied, Content, Fence, Keys, Observation};
use crate::key::Id;
use crate::scheduler::{Item, Next, Outcome, Seen, Staged};
use crate::time;
use crate::value::{self, Held};

impl Keeper {
    /// Observes and loads as a pass does, with `:now` at the edge, and keeps the result instead of writing it.
    pub(super) async fn stage(
        &self,
        reader: &mut Reader<'_>,
        items: &[Item],
        outcomes: &mut [Outcome],
    ) -> Result<(), Failure> {
        self.check_lag(reader).await?;
        let edge = items[0].terms.edge;
        let ids: Vec<Id> = items.iter().map(|item| item.id.clone()).collect();
        let observed = self.observe(&Keys::render(&self.cache.key, &ids).all()).await?;
        let loaded = self.load(reader, &ids, time::wall(edge), Depth::Whole).await?;
        let encoder = self.encoder()?;
        let stage = |item: &Item, observation: Option<Observation>, loaded: Loaded| {
            let observation = observation.filter(|observation| !observation.expiry.may_be_provisional(time::now()))?;
            let row = match loaded {
                // A copy, so that one staged value does not keep its whole batch in memory.
                Loaded::Row { data, .. } => Some(Bytes::copy_from_slice(&data)),
                Loaded::Missing => None,
                Loaded::Failed { .. } => return None,
            };
            let next = match self.understand(&observation).compare(&encoder, row.as_deref(), item.digest, None).ok()? {
                Standing::Same => Next::Same,
                Standing::Differs => row.map_or(Next::Missing, Next::Row),
                Standing::Absent | Standing::Foreign => return None,
            };
            Some(Box::new(Staged { edge, sha: Fence::sha(observation.stored()), expiry: observation.expiry, next }))
        };
        for (((item, observation), loaded), outcome) in items.iter().zip(observed).zip(loaded).zip(outcomes) {
            *outcome = Outcome::Staged(stage(item, observation, loaded));
        }
        Ok(())
    }

    /// Switches about a tenth of a second's worth of values. Several chunks are under way, so that Redis applies one
    /// while the next is prepared.
    pub(super) async fn switch_some(&self) {
        let chunks = std::iter::repeat_with(|| self.agenda().take_switches(1000, BATCH_BYTES / 2, time::now()));
        let chunks = chunks.take(12).take_while(|chunk| !chunk.is_empty());
        stream::iter(chunks).for_each_concurrent(4, |chunk| self.switch(chunk)).await;
    }

    /// Writes staged values under their fences, with no read of the source or of Redis.
    async fn switch(&self, switches: Vec<(Item, Staged)>) {
        let (now, style) = (time::now(), &self.cache.style);
        let keys = Keys::render(&self.cache.key, switches.iter().map(|(item, _)| &item.id));
        let marker = style.marker_data();
        let observations: Vec<Observation> = switches
            .iter()
            .map(|(_, staged)| Observation { content: Content::Absent, expiry: staged.expiry })
            .collect();
        let (mut plans, mut ops) = (Vec::new(), Vec::new());
        let may_write = self.guard.lock().hold.is_none() && !self.station.is_paused();
        for (index, ((item, staged), observation)) in
            switches.iter().zip(&observations).enumerate().filter(|_| may_write)
        {
            let (wanted, data) = match (&staged.next, &marker) {
                (Next::Row(data), _) => (Wanted::Row, &data[..]),
                (_, Some(marker)) => (Wanted::Marker, &marker[..]),
                (_, None) => (Wanted::Nothing, &[][..]),
            };
            let found = Found {
                observation,
                held: Some(Ok(Held { data: Default::default(), is_marker: item.is_marker, logical: None })),
            };
            let target =
                decide::target(&self.cache.timing, &item.terms, &item.id, wanted != Wanted::Row, fastrand::f64(), now);
            let aim = Aim::lasting(Standing::Differs, wanted, data, target);
            let (planned, op) =
                self.plan(&found, &aim, || Fence { sha: staged.sha, stamp: Some(staged.expiry.stamp) }, now);
            ops.extend(op.map(|op| (keys.get(index), op)));
            plans.push(match planned.action {
                Action::Delete => (None, false, Seen::ABSENT),
                _ => (Some(value::digest(data)), wanted == Wanted::Marker, seen(planned.expiry, planned.logical)),
            });
        }
        let results = self.redis.commit(&ops, self.kind()).await.unwrap_or_default();
        let written = |index: usize| (results.get(index) == Some(&Some(Applied::Done))).then(|| plans[index]);
        {
            let mut agenda = self.edit();
            for (index, (item, _)) in switches.iter().enumerate() {
                self.bump(if written(index).is_some() { Counter::Switched } else { Counter::Fenced });
                agenda.switched(item, written(index), time::now());
            }
        }
        self.announce(
            &switches
                .iter()
                .enumerate()
                .filter(|(index, _)| written(*index).is_some())
                .map(|(_, (item, _))| &item.id)
                .collect::<Vec<_>>(),
        )
        .await;
    }
}
