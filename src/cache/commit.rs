//! Fenced writes: each applies only if its key is still as it was observed.

use std::borrow::Cow;
use std::ops::Range;

use redis::{Cmd, Value};

use super::exchange::{Call, Reply};
use super::observe::{PerKey, RUN};
use super::script::{COMMIT, EXTEND};
use super::{CacheError, Kind, Redis};

/// What a key must still hold. The expiry catches a key that was deleted and refilled with the same bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Fence {
    pub sha: [u8; 20],
    /// None fences on the value alone.
    pub stamp: Option<i64>,
}

impl Fence {
    pub fn sha(stored: &[u8]) -> [u8; 20] {
        sha1_smol::Sha1::from(stored).digest().bytes()
    }
}

/// Expiries here are stamps on Redis's clock.
pub enum Op<'a> {
    Fill {
        value: Cow<'a, [u8]>,
        expiry: i64,
    },
    /// Fenced on the expiry, which any rewrite moves. If readers have moved it, the fence falls back to `held`, and
    /// the expiry can then only grow.
    Extend {
        held: &'a [u8],
        from: i64,
        to: i64,
    },
    Replace {
        fence: Fence,
        value: Cow<'a, [u8]>,
        expiry: i64,
    },
    Delete {
        fence: Fence,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Applied {
    Done,
    /// An extension found the same value with another expiry. This is its expiry now.
    Moved(i64),
    /// Someone wrote or deleted the key, so it was left.
    Changed,
    /// Only the expiry differs from the fence, so the key was left.
    ExpiryMoved,
    /// Redis is out of memory.
    Full,
}

/// How an operation is sent. The first two are the common ones, and cost Redis a third of the general script.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Route {
    SetNx,
    Extend,
    General,
}

impl Redis {
    /// One result for each operation. None means that its node failed, so it may or may not have applied.
    pub async fn commit(&self, ops: &[(&str, Op<'_>)], kind: Kind) -> Result<Vec<Option<Applied>>, CacheError> {
        let route = |op: &Op| match op {
            Op::Fill { expiry, .. } if kind == Kind::String && *expiry > 0 => Route::SetNx,
            Op::Extend { .. } => Route::Extend,
            _ => Route::General,
        };
        let mut results = PerKey::new(ops.len());
        let mut pending: Vec<(usize, Route)> = ops.iter().map(|(_, op)| route(op)).enumerate().collect();
        while !pending.is_empty() {
            let (mut calls, mut groups) = (Vec::new(), Vec::new());
            let mut routed = [Route::Extend, Route::General, Route::SetNx].map(|route| (route, Vec::new()));
            for (route, indexes) in &mut routed {
                indexes.extend(pending.iter().filter(|(_, own)| own == route).map(|(index, _)| *index));
            }
            for (route, indexes) in &routed {
                for run in self.runs_for(*route, ops, indexes, kind) {
                    calls.push(call(*route, ops, &indexes[run.clone()], kind));
                    groups.push((*route, &indexes[run]));
                }
            }
            pending.clear();
            self.count_lookups(routed[0].1.len() + 2 * routed[1].1.len(), 0);
            for ((route, indexes), reply) in groups.into_iter().zip(self.exchange(calls).await) {
                if reply.as_ref().is_err_and(|error| error.message.starts_with("OOM")) {
                    indexes.iter().for_each(|&index| results.set(index, Applied::Full));
                    continue;
                }
                let Some(Reply { value, .. }) = results.ok(reply) else { continue };
                let mut numbers = value
                    .as_sequence()
                    .unwrap_or_default()
                    .iter()
                    .filter_map(|value| if let Value::Int(number) = value { Some(*number) } else { None })
                    .peekable();
                for (position, &index) in (1..).zip(indexes) {
                    match route {
                        Route::SetNx => {
                            results.set(index, if value == Value::Nil { Applied::Changed } else { Applied::Done })
                        }
                        Route::Extend if numbers.next_if_eq(&position).is_some() => {
                            pending.push((index, Route::General))
                        }
                        Route::Extend => results.set(index, Applied::Done),
                        Route::General => results.set(index, applied(&ops[index].1, numbers.next())),
                    }
                }
            }
        }
        results.finish()
    }

    fn runs_for(&self, route: Route, ops: &[(&str, Op)], indexes: &[usize], kind: Kind) -> Vec<Range<usize>> {
        let bytes = |position: usize| match &ops[indexes[position]].1 {
            Op::Fill { value, .. } | Op::Replace { value, .. } => value.len(),
            Op::Extend { held, .. } => held.len(),
            Op::Delete { .. } => 0,
        };
        match route {
            Route::SetNx => self.runs(indexes.len(), 1, |_| 0),
            Route::Extend => self.runs(indexes.len(), RUN, |_| 0),
            Route::General => self
                .runs(indexes.len(), RUN / 2, |position| bytes(position) * if kind == Kind::String { 2 } else { 32 }),
        }
    }

    pub async fn publish(&self, channel: &str, keys: &[&str]) -> Result<(), CacheError> {
        self.query_each::<u64>(
            keys.iter().map(|&key| (key, redis::cmd("PUBLISH").arg(channel).arg(key).take())).collect(),
        )
        .await
        .map(drop)
    }
}

fn call<'a>(route: Route, ops: &[(&'a str, Op)], indexes: &[usize], kind: Kind) -> Call<'a> {
    let keys = || indexes.iter().map(|&index| ops[index].0).collect::<Vec<_>>();
    let (key, first) = &ops[indexes[0]];
    let mut command;
    match (route, first) {
        (Route::SetNx, Op::Fill { value, expiry }) => {
            command = Cmd::with_capacity(6, key.len() + value.len() + 32);
            command.arg("SET").arg(key).arg(&**value).arg("NX").arg("PXAT").arg(expiry);
        }
        (Route::Extend, _) => {
            let mut packed = Vec::with_capacity((8 + 13) * indexes.len());
            for &index in indexes {
                if let Op::Extend { from, to, .. } = ops[index].1 {
                    packed.extend((from as f64).to_le_bytes());
                    // Milliseconds have 13 digits from 2001 until 2286.
                    packed.extend_from_slice(
                        itoa::Buffer::new().format(to.clamp(10i64.pow(12), 10i64.pow(13) - 1)).as_bytes(),
                    );
                }
            }
            command = EXTEND.command(&keys());
            command.arg(packed);
        }
        _ => {
            command = COMMIT.command(&keys());
            command.arg(kind.name());
            for &index in indexes {
                let (action, fence, expiry, value): (_, _, _, &[u8]) = match &ops[index].1 {
                    Op::Fill { value, expiry } => ("fill", Fence { sha: [0; 20], stamp: None }, *expiry, value),
                    Op::Extend { held, to, .. } => ("extend", Fence { sha: Fence::sha(held), stamp: None }, *to, &[]),
                    Op::Replace { fence, value, expiry } => ("replace", *fence, *expiry, value),
                    Op::Delete { fence } => ("delete", *fence, 0, &[]),
                };
                let stamp = fence.stamp.map(|stamp| stamp.to_string()).unwrap_or_default();
                command.arg(action).arg(hex::encode(fence.sha)).arg(stamp).arg(expiry).arg(value);
            }
        }
    }
    (key, command)
}

/// Reads one of the commit script's results.
fn applied(op: &Op, result: Option<i64>) -> Applied {
    match (result, op) {
        (None | Some(-10), _) => Applied::Changed,
        (Some(-11), _) => Applied::ExpiryMoved,
        (Some(-12), _) => Applied::Full,
        (Some(stamp), Op::Extend { .. }) => Applied::Moved(stamp),
        _ => Applied::Done,
    }
}
