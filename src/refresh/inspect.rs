//! The first two steps of a pass, for commands that only look: `diff`, `ready`, `plan` and `check`.

use bytes::Bytes;
use jiff::Timestamp;

use super::decide::Standing;
use super::load::{Depth, Loaded};
use super::{Failure, Keeper, Reader};
use crate::cache::{CacheError, Keys};
use crate::key::Id;
use crate::scheduler::Next;
use crate::time::{self, Millis};
use crate::value::{self, Difference, preview};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Verdict {
    Absent,
    Same,
    Differs(Vec<Difference>),
    /// Why, and how it differs.
    Foreign(String, Vec<Difference>),
    Failed(String),
}

pub struct Finding {
    pub verdict: Verdict,
    /// The row's data, if there is a row.
    pub row: Option<Bytes>,
    /// What would be written, if anything.
    pub value: Option<Vec<u8>>,
}

/// What Redis holds for a key, judged without the source.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Presence {
    Absent,
    Row,
    Marker,
    Provisional,
    Foreign(String),
    Unreachable,
}

impl Keeper {
    /// Reads ids from Redis and from the source, within the budget. `instant` is the query's `:now`.
    pub async fn inspect(
        &self,
        reader: &mut Reader<'_>,
        ids: &[Id],
        instant: Timestamp,
    ) -> Result<Vec<Finding>, Failure> {
        let mut findings = Vec::with_capacity(ids.len());
        while findings.len() < ids.len() {
            if self.station.is_paused() {
                return Err(Failure::Paused);
            }
            let ids = &ids[findings.len()..][..(ids.len() - findings.len()).min(self.most_keys()).min(reader.batch())];
            reader.afford(ids.len()).await;
            let observed = self.observe(&Keys::render(&self.cache.key, ids).all()).await?;
            let loaded = self.load(reader, ids, instant, Depth::Whole).await?;
            reader.release();
            let (encoder, sample, style) = (self.encoder()?, self.sample(), &self.cache.style);
            for ((id, observation), loaded) in ids.iter().zip(observed).zip(loaded) {
                let row = if let Loaded::Row { data, .. } = &loaded { Some(&data[..]) } else { None };
                let expires = instant.as_millisecond() + self.cache.timing.ttl;
                let value = row
                    .map(|data| style.seal(data, expires))
                    .or_else(|| style.marker_data().filter(|_| loaded == Loaded::Missing))
                    .map(Into::into);
                let verdict = match (&observation, &loaded) {
                    (_, Loaded::Failed { reason, .. }) => Verdict::Failed(reason.clone()),
                    (None, _) => Verdict::Failed("its Redis node does not answer".into()),
                    (Some(observation), _) => {
                        let found = self.understand(observation);
                        let differences = || match (found.own().filter(|held| !held.is_marker), row) {
                            (Some(held), Some(row)) => encoder.differences(&held.data, row),
                            _ => {
                                let redis = if found.own().is_some_and(|held| held.is_marker) {
                                    "the null marker".into()
                                } else {
                                    preview(observation.stored())
                                };
                                vec![Difference {
                                    field: String::new(),
                                    kind: "other value".into(),
                                    redis: Some(redis),
                                    source: Some(row.map_or("no such row".into(), preview)),
                                }]
                            }
                        };
                        match found.compare(&encoder, row, self.known_digest(id), sample.as_deref()) {
                            Ok(Standing::Absent) => Verdict::Absent,
                            Ok(Standing::Same) => Verdict::Same,
                            Ok(_) => Verdict::Differs(differences()),
                            Err(reason) => Verdict::Foreign(reason, differences()),
                        }
                    }
                };
                let row = if let Loaded::Row { data, .. } = loaded { Some(data) } else { None };
                findings.push(Finding { verdict, row, value });
            }
        }
        Ok(findings)
    }

    /// Whether each id has a staged value that is no longer what the source gives for `edge`.
    pub async fn outdated_stagings(
        &self,
        reader: &mut Reader<'_>,
        ids: &[Id],
        edge: Timestamp,
    ) -> Result<Vec<bool>, Failure> {
        let findings = self.inspect(reader, ids, edge).await?;
        let agenda = self.agenda();
        let is_outdated = |(id, finding): (&Id, Finding)| match agenda.staged(id) {
            None => false,
            Some(Next::Same) => matches!(finding.verdict, Verdict::Differs(_)),
            Some(Next::Missing) => finding.row.is_some(),
            Some(Next::Row(data)) => finding.row.as_ref() != Some(data),
        };
        Ok(ids.iter().zip(findings).map(is_outdated).collect())
    }

    /// What Redis holds for each id, when that expires, and its data.
    pub async fn presence(
        &self,
        ids: &[Id],
        mut visit: impl FnMut(&Id, Presence, Millis, &[u8]),
    ) -> Result<(), CacheError> {
        let observed = self.observe(&Keys::render(&self.cache.key, ids).all()).await?;
        let (encoder, sample, now) = (self.encoder().ok(), self.sample(), time::now());
        for (id, observation) in ids.iter().zip(&observed) {
            let Some(observation) = observation else {
                visit(id, Presence::Unreachable, 0, &[]);
                continue;
            };
            let (found, known) = (self.understand(observation), self.known_digest(id));
            let presence = match &found.held {
                None => Presence::Absent,
                Some(Err(reason)) => Presence::Foreign(reason.clone()),
                Some(Ok(held)) => {
                    let is_known = known == Some(value::digest(&held.data));
                    match encoder
                        .as_ref()
                        .filter(|_| !is_known && !held.is_marker)
                        .and_then(|encoder| encoder.foreign(&held.data, sample.as_deref()))
                    {
                        Some(reason) => Presence::Foreign(reason),
                        None if !is_known && observation.expiry.may_be_provisional(now) => Presence::Provisional,
                        None if held.is_marker => Presence::Marker,
                        None => Presence::Row,
                    }
                }
            };
            visit(id, presence, found.seen().expires, observation.stored());
        }
        Ok(())
    }

    fn known_digest(&self, id: &str) -> Option<std::num::NonZeroU64> {
        self.agenda().digest(id)
    }
}
