//! Reading keys without changing them.

use std::ops::Range;

use bytes::Bytes;
use redis::{Cmd, Value};

use super::exchange::{Call, Reply};
use super::script::{EXPIRIES, SNAPSHOT};
use super::{CacheError, Expiry, Fence, Kind, Redis};
use crate::time::{self, MINUTE};

/// Keys in one command, which then blocks Redis for about a tenth of a millisecond.
pub(super) const RUN: usize = 64;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Content {
    Absent,
    /// A string, or a collection's packed elements.
    Stored(Bytes),
    /// The name of a Redis type other than the cache's.
    OtherType(String),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Observation {
    pub content: Content,
    pub expiry: Expiry,
}

impl Observation {
    pub fn stored(&self) -> &[u8] {
        if let Content::Stored(bytes) = &self.content { bytes } else { &[] }
    }

    pub fn fence(&self) -> Fence {
        Fence { sha: Fence::sha(self.stored()), stamp: Some(self.expiry.stamp) }
    }
}

/// A result for each key, where None is a key on a node that is down. If all are, that is an error instead.
pub struct PerKey<T> {
    found: Vec<Option<T>>,
    error: Option<CacheError>,
}

impl<T> PerKey<T> {
    pub fn new(count: usize) -> Self {
        Self { found: std::iter::repeat_with(|| None).take(count).collect(), error: None }
    }

    pub fn set(&mut self, index: usize, found: T) {
        self.found[index] = Some(found);
    }

    /// Notes a failure.
    pub fn ok(&mut self, reply: Result<Reply, CacheError>) -> Option<Reply> {
        reply.map_err(|error| self.error = Some(error)).ok()
    }

    /// How many results pass `test`, and how many do not.
    fn split(&self, test: impl Fn(&T) -> bool) -> (usize, usize) {
        self.found
            .iter()
            .flatten()
            .fold((0, 0), |(yes, no), found| if test(found) { (yes + 1, no) } else { (yes, no + 1) })
    }

    pub fn finish(self) -> Result<Vec<Option<T>>, CacheError> {
        match self.error {
            Some(error) if self.found.iter().all(Option::is_none) => Err(error),
            _ => Ok(self.found),
        }
    }
}

impl Redis {
    pub async fn expiries(&self, keys: &[&str]) -> Result<Vec<Option<Expiry>>, CacheError> {
        let (runs, is_native) = (self.runs(keys.len(), RUN, |_| 0), self.has_expire_time().await);
        let replies =
            self.exchange(runs.iter().map(|run| expiries_call(&keys[run.clone()], is_native)).collect()).await;
        let mut found = PerKey::new(keys.len());
        for (run, reply) in runs.into_iter().zip(replies) {
            let reply = found.ok(reply);
            run.zip(unpack(&reply)).for_each(|(index, expiry)| found.set(index, expiry));
        }
        let (present, absent) = found.split(|expiry| !expiry.is_absent());
        self.count_lookups(present, absent);
        found.finish()
    }

    /// Whether Redis holds any of these keys.
    pub async fn holds_any(&self, keys: &[&str]) -> Result<bool, CacheError> {
        let mut found = PerKey::new(keys.len());
        let present = self.observe_absence(Subset::all(keys), &mut found).await;
        found.finish().map(|_| !present.is_empty())
    }

    /// An absent key's expiry for each key, if there are many and Redis holds none of a sample of them.
    pub async fn presume_absent(&self, keys: &[&str]) -> Option<Vec<Expiry>> {
        const SAMPLE: usize = 64;
        let step = keys.len() / SAMPLE;
        if step < 4 || self.holds_any(&keys.iter().copied().step_by(step).collect::<Vec<_>>()).await.ok()? {
            return None;
        }
        let routes = self.routes().await.ok()?;
        let skews = routes.skews().await.ok()?;
        keys.iter().map(|key| Some(Expiry::absent(skews[routes.owner(key)?]))).collect()
    }

    /// Each key's value and expiry. `typical_bytes` keeps large values from blocking Redis in one command.
    ///
    /// Each way of looking settles the keys that it can, and leaves the rest to a dearer one.
    pub async fn observe(
        &self,
        keys: &[&str],
        kind: Kind,
        typical_bytes: usize,
        likely_absent: bool,
    ) -> Result<Vec<Option<Observation>>, CacheError> {
        let (mut found, mut unsettled) = (PerKey::new(keys.len()), Subset::all(keys));
        if likely_absent {
            unsettled = Subset::of(keys, self.observe_absence(unsettled, &mut found).await);
        }
        if kind == Kind::String && (!self.is_cluster() || self.has_expire_time().await) {
            unsettled = Subset::of(keys, self.observe_strings(unsettled, typical_bytes, &mut found).await);
        }
        self.observe_by_script(unsettled, kind, typical_bytes, &mut found).await;
        found.finish()
    }

    /// Asking whether any of a run exists is ten times cheaper than asking which. Returns the runs where some do.
    async fn observe_absence(
        &self,
        Subset { keys, indexes }: Subset<'_>,
        found: &mut PerKey<Observation>,
    ) -> Vec<usize> {
        let runs = self.runs(keys.len(), 4 * RUN, |_| 0);
        let call = |run: &Range<usize>| (keys[run.start], over_keys("EXISTS", &keys[run.clone()]));
        let mut unsettled = Vec::new();
        for (run, reply) in runs.iter().zip(self.exchange(runs.iter().map(call).collect()).await) {
            let Some(Reply { value: Value::Int(present), skew }) = found.ok(reply) else { continue };
            self.count_lookups(present as usize, run.len() - present as usize);
            for &index in &indexes[run.clone()] {
                if present > 0 {
                    unsettled.push(index)
                } else {
                    found.set(index, Observation { content: Content::Absent, expiry: Expiry::absent(skew) })
                }
            }
        }
        unsettled
    }

    /// MGET spares Lua a copy of each value. The expiries are read first, so a write between the two commands moves
    /// the expiry and fails any fence. Returns the keys on which the two disagree, as those of another type do.
    async fn observe_strings(
        &self,
        Subset { keys, indexes }: Subset<'_>,
        typical_bytes: usize,
        found: &mut PerKey<Observation>,
    ) -> Vec<usize> {
        let (runs, is_native) = (self.runs(keys.len(), RUN, |_| typical_bytes / 4), self.has_expire_time().await);
        let calls = |run: &Range<usize>| {
            [expiries_call(&keys[run.clone()], is_native), (keys[run.start], over_keys("MGET", &keys[run.clone()]))]
        };
        let mut replies = self.exchange(runs.iter().flat_map(calls).collect()).await.into_iter();
        let (mut unsettled, mut absent) = (Vec::new(), 0);
        for run in runs {
            let mut next = || replies.next().and_then(|reply| found.ok(reply));
            let (expiries, Some(Reply { value: Value::Array(values), .. })) = (next(), next()) else { continue };
            for ((&index, expiry), value) in indexes[run].iter().zip(unpack(&expiries)).zip(values) {
                absent += usize::from(expiry.is_absent());
                match (value, expiry.is_absent()) {
                    (Value::BulkString(bytes), false) => {
                        found.set(index, Observation { content: Content::Stored(bytes.into()), expiry })
                    }
                    (Value::Nil, true) => found.set(index, Observation { content: Content::Absent, expiry }),
                    _ => unsettled.push(index),
                }
            }
        }
        self.count_lookups(2 * (keys.len() - absent), 2 * absent);
        unsettled
    }

    async fn observe_by_script(
        &self,
        Subset { keys, indexes }: Subset<'_>,
        kind: Kind,
        typical_bytes: usize,
        found: &mut PerKey<Observation>,
    ) {
        // Lua pays for each element of a collection.
        let runs = self.runs(keys.len(), RUN, |_| typical_bytes * if kind == Kind::String { 2 } else { 16 });
        let call = |run: &Range<usize>| (keys[run.start], SNAPSHOT.command(&keys[run.clone()]).arg(kind.name()).take());
        for (run, reply) in runs.iter().zip(self.exchange(runs.iter().map(call).collect()).await) {
            let Some(Reply { value: Value::Array(values), skew }) = found.ok(reply) else { continue };
            let mut values = values.into_iter();
            for &index in &indexes[run.clone()] {
                let (Some(Value::Int(stamp)), Some(content)) = (values.next(), values.next()) else { break };
                let content = match content {
                    Value::BulkString(bytes) => Content::Stored(bytes.into()),
                    Value::SimpleString(name) => Content::OtherType(name),
                    _ => Content::Absent,
                };
                if content == Content::Absent {
                    self.count_lookups(0, 1)
                } else {
                    self.count_lookups(2, 0)
                }
                found.set(index, Observation { content, expiry: Expiry { stamp, skew } });
            }
        }
    }

    /// Whether PEXPIRETIME may be sent outside a script, which matters only on a cluster, where each command has one key.
    /// It is asked anew every minute, since a failover may lead to another version.
    async fn has_expire_time(&self) -> bool {
        let (known, now) = (*self.expire_time.lock(), time::now());
        match known {
            _ if !self.is_cluster() => false,
            Some((has, at)) if now - at < MINUTE => has,
            _ => {
                let Ok(routes) = self.routes().await else { return false };
                let mut has = true;
                for node in &routes.masters {
                    // A redirection shows as well as an answer does that the command is known and allowed.
                    has &= node
                        .query::<i64>(redis::cmd("PEXPIRETIME").arg("keepwarm:probe"))
                        .await
                        .err()
                        .is_none_or(|error| !error.refused);
                }
                *self.expire_time.lock() = Some((has, now));
                has
            }
        }
    }
}

/// Some of a batch's keys, and where each is in the batch.
struct Subset<'a> {
    keys: Vec<&'a str>,
    indexes: Vec<usize>,
}

impl<'a> Subset<'a> {
    fn all(keys: &[&'a str]) -> Self {
        Self::of(keys, (0..keys.len()).collect())
    }

    fn of(keys: &[&'a str], indexes: Vec<usize>) -> Self {
        Self { keys: indexes.iter().map(|&index| keys[index]).collect(), indexes }
    }
}

fn over_keys(name: &str, keys: &[&str]) -> Cmd {
    let mut command = Cmd::with_capacity(keys.len() + 1, keys.len() * (keys[0].len() + 4) + name.len());
    command.arg(name).arg(keys);
    command
}

fn expiries_call<'a>(keys: &[&'a str], is_native: bool) -> Call<'a> {
    (keys[0], if is_native { over_keys("PEXPIRETIME", keys) } else { EXPIRIES.command(keys) })
}

fn unpack(reply: &Option<Reply>) -> impl Iterator<Item = Expiry> {
    let (single, packed, skew) = match reply {
        Some(Reply { value: Value::Int(stamp), skew }) => (Some(*stamp), &[][..], *skew),
        Some(Reply { value: Value::BulkString(packed), skew }) => (None, &packed[..], *skew),
        _ => (None, &[][..], 0),
    };
    let stamps = packed.as_chunks().0.iter().map(|double| f64::from_le_bytes(*double) as i64);
    single.into_iter().chain(stamps).map(move |stamp| Expiry { stamp, skew })
}
