//! `GET /v1/keys/{key}`: what Redis holds, filled first if it holds nothing.

use std::num::NonZeroU32;
use std::sync::Arc;

use axum::extract::{Path, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use hashbrown::HashMap;
use parking_lot::Mutex;
use serde_json::Value;

use super::memory::Memory;
use super::plain;
use crate::cache::Kind;
use crate::engine::Engine;
use crate::key::Id;
use crate::refresh::{Keeper, Presence};
use crate::scheduler::{Lane, Status};
use crate::time::{self, MINUTE, Millis, SECOND};
use crate::value::{Format, elements};

/// How long Redis gets before it counts as down.
const LOOK_TIMEOUT: Millis = SECOND;

#[derive(Clone)]
enum Reply {
    Value(Bytes),
    NoSuchRow,
    Unavailable(String),
    RedisDown(String),
}

pub struct ReadThrough {
    engine: Arc<Engine>,
    /// The fills under way, which every reader of the same key joins.
    fills: Mutex<HashMap<String, Shared<BoxFuture<'static, Reply>>>>,
    /// By source, with the `rate` that it was made for.
    allowances: Mutex<HashMap<String, (usize, DefaultDirectRateLimiter)>>,
    memory: Mutex<Memory>,
}

pub async fn get(State(this): State<Arc<ReadThrough>>, Path(key): Path<String>) -> Response {
    let Some((keeper, id)) = this.engine.world().resolve(&key).map(|(keeper, id)| (keeper.clone(), id)) else {
        // Not 404, which a reader would take for "no such row".
        return plain(StatusCode::BAD_REQUEST, "this is not a key of any cache");
    };
    let reply = match look(&keeper, &id).await {
        Some(reply) => reply,
        None => this.join_fill(&keeper, &key, id).await,
    };
    let answer = match reply {
        Reply::Value(value) => Some(value),
        Reply::NoSuchRow => None,
        Reply::Unavailable(reason) => return unavailable(&reason),
        Reply::RedisDown(reason) => {
            let recalled = this.memory.lock().recall(&key, time::now());
            return recalled.map_or_else(
                || unavailable(&reason),
                |answer| ([("keepwarm-source", "memory")], respond(&keeper, answer)).into_response(),
            );
        }
    };
    this.memory.lock().keep(&key, answer.clone(), time::now());
    respond(&keeper, answer)
}

/// None is a miss.
async fn look(keeper: &Keeper, id: &Id) -> Option<Reply> {
    let mut reply = None;
    let visit = |_: &Id, presence, expires, stored: &[u8]| {
        reply = match presence {
            Presence::Absent => None,
            Presence::Unreachable => Some(Reply::RedisDown("the key's Redis node does not answer".into())),
            Presence::Foreign(reason) if stored.is_empty() => Some(Reply::Unavailable(reason)),
            Presence::Row if expires <= time::now() => None,
            _ if keeper.cache.style.open(stored).is_ok_and(|held| held.is_marker) => Some(Reply::NoSuchRow),
            _ => Some(Reply::Value(Bytes::copy_from_slice(stored))),
        };
    };
    match tokio::time::timeout(time::duration(LOOK_TIMEOUT), keeper.presence(std::slice::from_ref(id), visit)).await {
        Ok(Ok(())) => reply,
        Ok(Err(error)) => Some(Reply::RedisDown(format!("Redis failed: {error}"))),
        Err(_) => Some(Reply::RedisDown("Redis does not answer".into())),
    }
}

impl ReadThrough {
    pub fn new(engine: Arc<Engine>) -> Self {
        Self { engine, fills: Mutex::default(), allowances: Mutex::default(), memory: Mutex::default() }
    }

    async fn join_fill(self: &Arc<Self>, keeper: &Arc<Keeper>, key: &str, id: Id) -> Reply {
        let report = keeper.agenda().report(&id, time::now());
        let is_recent = |at: Millis| time::now() - at < keeper.cache.timing.null_ttl;
        let lacks_row = report
            .as_ref()
            .is_some_and(|report| report.status == Status::NoRow && report.confirmed_at.is_some_and(is_recent));
        if lacks_row || (!report.is_some_and(|report| report.is_listed) && keeper.rules_out(&id)) {
            return Reply::NoSuchRow;
        }
        // A task of its own, so that the fill goes on for the others when the first reader hangs up.
        let start = || {
            let (this, keeper, key) = (self.clone(), keeper.clone(), key.to_owned());
            let task = tokio::spawn(async move {
                let reply = this.fill(&keeper, &id).await;
                this.fills.lock().remove(&key);
                reply
            });
            task.map(|reply| reply.unwrap_or_else(|_| Reply::Unavailable("keepwarm is stopping".into())))
                .boxed()
                .shared()
        };
        let fill = self.fills.lock().entry_ref(key).or_insert_with(start).clone();
        fill.await
    }

    async fn fill(&self, keeper: &Arc<Keeper>, id: &Id) -> Reply {
        // Another fill may have ended since this reader missed.
        if let Some(reply) = look(keeper, id).await {
            return reply;
        } else if keeper.station.is_breaker_open() && keeper.agenda().urgency().is_some() {
            return Reply::Unavailable("the source is failing".into());
        } else if !self.is_within_budget(keeper) {
            return Reply::Unavailable("over budget".into());
        }
        let errand = keeper.errand([id.as_str()].into_iter(), Lane::Asked, false);
        let patience = time::duration(2 * keeper.station.source().settings.timeout);
        match tokio::time::timeout(patience, errand.finish(1)).await {
            Ok(Ok(progress)) if progress.missing > 0 => Reply::NoSuchRow,
            Ok(Ok(progress)) => {
                let reason = progress
                    .examples
                    .into_iter()
                    .next()
                    .map_or("it was deleted again at once".into(), |(_, reason)| reason);
                look(keeper, id).await.unwrap_or(Reply::Unavailable(reason))
            }
            Ok(Err(error)) => Reply::Unavailable(error.to_string()),
            Err(_) => Reply::Unavailable("the fill took too long".into()),
        }
    }

    /// Readers go ahead of every renewal, so they get at most half of the budget, and less where the lists need more.
    fn is_within_budget(&self, keeper: &Keeper) -> bool {
        let (station, world) = (&keeper.station, self.engine.world());
        let rate = station.budget.limits().rate;
        let sharing = world.keepers.values().filter(|other| other.cache.source == station.name);
        let needed: f64 = sharing.map(|other| self.engine.steady_rate(other, MINUTE)).sum();
        let share = (1.0 - needed / rate as f64).clamp(0.05, 0.5);
        let cells = |count: usize| NonZeroU32::new(count.min(rate) as u32).unwrap_or(NonZeroU32::MIN);
        let mut allowances = self.allowances.lock();
        if allowances.get(&station.name).is_none_or(|(made_for, _)| *made_for != rate) {
            allowances.insert(station.name.clone(), (rate, RateLimiter::direct(Quota::per_second(cells(rate)))));
        }
        // A fill reads its id twice.
        matches!(allowances[&station.name].1.check_n(cells((2.0 / share).ceil() as usize)), Ok(Ok(())))
    }
}

fn unavailable(reason: &str) -> Response {
    ([(header::RETRY_AFTER, "1")], plain(StatusCode::SERVICE_UNAVAILABLE, reason)).into_response()
}

fn respond(keeper: &Keeper, answer: Option<Bytes>) -> Response {
    let typed = |media_type: &'static str, body: Bytes| ([(header::CONTENT_TYPE, media_type)], body).into_response();
    match (answer, keeper.cache.style.format) {
        (None, _) => plain(StatusCode::NOT_FOUND, "no such row"),
        (Some(value), Format::Raw) => typed("application/octet-stream", value),
        (Some(value), Format::Json | Format::JsonArray) => typed("application/json", value),
        (Some(packed), format) => match collection(&packed, format.kind()) {
            Some(json) => typed("application/json", json.to_string().into()),
            None => plain(StatusCode::NOT_ACCEPTABLE, "the key is filled, but has binary elements; read it from Redis"),
        },
    }
}

/// A collection has no bytes of its own, so it is given as JSON with the texts that Redis would give.
fn collection(packed: &[u8], kind: Kind) -> Option<Value> {
    let texts: Vec<&str> =
        elements::unpack(packed).map(|element| str::from_utf8(element).ok()).collect::<Option<_>>()?;
    Some(match kind {
        Kind::Hash => texts.as_chunks().0.iter().map(|&[field, value]| (field, value)).collect(),
        Kind::Zset => texts.chunks(2).collect(),
        _ => texts.into(),
    })
}
