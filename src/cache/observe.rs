//! Reading keys without changing them.

use std::ops::Range;

use redis::Value;

use super::exchange::{Call, Reply};
use super::script::{EXPIRIES, SNAPSHOT};
use super::{CacheError, Expiry, Fence, Kind, Redis};

/// Keys in one reading command. It then blocks Redis for about a quarter of a millisecond.
const RUN: usize = 200;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Content {
    Absent,
    /// A string, or a collection's packed elements.
    Stored(Vec<u8>),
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
        let runs = self.runs(keys.len(), RUN, |_| 0);
        let replies = self.exchange(runs.iter().map(|run| expiries_call(keys, run)).collect()).await;
        let mut found = PerKey::new(keys.len());
        for (run, reply) in runs.into_iter().zip(replies) {
            let reply = found.ok(reply);
            run.zip(unpack(&reply)).for_each(|(index, expiry)| found.set(index, expiry));
        }
        let (present, absent) = found.split(|expiry| !expiry.is_absent());
        self.count_lookups(present, absent);
        found.finish()
    }

    /// Whether Redis holds any of these keys. This is ten times cheaper than asking which.
    pub async fn holds_any(&self, keys: &[&str]) -> Result<bool, CacheError> {
        let call = |run: Range<usize>| (keys[run.start], redis::cmd("EXISTS").arg(&keys[run]).take());
        let counts: Vec<usize> =
            self.query_each(self.runs(keys.len(), 4 * RUN, |_| 0).into_iter().map(call).collect()).await?;
        let present = counts.iter().sum();
        self.count_lookups(present, keys.len() - present);
        Ok(present > 0)
    }

    /// Each key's value and expiry. `typical_bytes` keeps large values from blocking Redis in one command.
    pub async fn observe(
        &self,
        keys: &[&str],
        kind: Kind,
        typical_bytes: usize,
    ) -> Result<Vec<Option<Observation>>, CacheError> {
        let mut found = PerKey::new(keys.len());
        let by_mget = kind == Kind::String && !self.is_cluster();
        let unsettled = if by_mget {
            self.observe_strings(keys, typical_bytes, &mut found).await
        } else {
            (0..keys.len()).collect()
        };
        if !unsettled.is_empty() {
            let keys: Vec<&str> = unsettled.iter().map(|&index| keys[index]).collect();
            // Lua pays for each element of a collection.
            let runs = self.runs(keys.len(), RUN / 2, |_| typical_bytes * if kind == Kind::String { 2 } else { 16 });
            let call =
                |run: &Range<usize>| (keys[run.start], SNAPSHOT.command(&keys[run.clone()]).arg(kind.name()).take());
            for (run, reply) in runs.iter().zip(self.exchange(runs.iter().map(call).collect()).await) {
                let Some(Reply { value: Value::Array(values), skew }) = found.ok(reply) else { continue };
                let mut values = values.into_iter();
                for &index in &unsettled[run.clone()] {
                    let (Some(Value::Int(stamp)), Some(content)) = (values.next(), values.next()) else { break };
                    let content = match content {
                        Value::BulkString(bytes) => Content::Stored(bytes),
                        Value::SimpleString(name) => Content::OtherType(name),
                        _ => Content::Absent,
                    };
                    found.set(index, Observation { content, expiry: Expiry { stamp, skew } });
                }
            }
        }
        let (present, absent) = found.split(|observation| observation.content != Content::Absent);
        self.count_lookups(2 * present, absent * if by_mget { 2 } else { 1 });
        found.finish()
    }

    /// MGET spares Lua a copy of each value. The expiries are read first, so a write between the two commands moves
    /// the expiry and fails any fence. Returns the keys on which the two disagree, as those of another type do.
    async fn observe_strings(
        &self,
        keys: &[&str],
        typical_bytes: usize,
        found: &mut PerKey<Observation>,
    ) -> Vec<usize> {
        let runs = self.runs(keys.len(), RUN, |_| typical_bytes / 4);
        let calls = |run: &Range<usize>| {
            [expiries_call(keys, run), (keys[run.start], redis::cmd("MGET").arg(&keys[run.clone()]).take())]
        };
        let mut replies = self.exchange(runs.iter().flat_map(calls).collect()).await.into_iter();
        let mut unsettled = Vec::new();
        for run in runs {
            let mut next = || replies.next().and_then(|reply| found.ok(reply));
            let (expiries, Some(Reply { value: Value::Array(values), .. })) = (next(), next()) else { continue };
            for ((index, expiry), value) in run.zip(unpack(&expiries)).zip(values) {
                match (value, expiry.is_absent()) {
                    (Value::BulkString(bytes), false) => {
                        found.set(index, Observation { content: Content::Stored(bytes), expiry })
                    }
                    (Value::Nil, true) => found.set(index, Observation { content: Content::Absent, expiry }),
                    _ => unsettled.push(index),
                }
            }
        }
        unsettled
    }
}

fn expiries_call<'a>(keys: &[&'a str], run: &Range<usize>) -> Call<'a> {
    (keys[run.start], EXPIRIES.command(&keys[run.clone()]))
}

fn unpack(reply: &Option<Reply>) -> impl Iterator<Item = Expiry> {
    let (packed, skew) = match reply {
        Some(Reply { value: Value::BulkString(packed), skew }) => (&packed[..], *skew),
        _ => (&[][..], 0),
    };
    packed.as_chunks().0.iter().map(move |double| Expiry { stamp: f64::from_le_bytes(*double) as i64, skew })
}
