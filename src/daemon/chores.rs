//! Background work that the plan calls for. A chore that a reload leaves the same is not interrupted.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hashbrown::HashSet;
use jiff::Timestamp;

use super::control::AbortOnDrop;
use super::inputs;
use crate::cache::Notice;
use crate::config::{IdQuery, ListSource, StatsInput};
use crate::engine::{Engine, Severity};
use crate::key::Id;
use crate::refresh::{Keeper, Reader};
use crate::source::{Cell, Query};
use crate::time::{self, MINUTE, Millis, SECOND};

const TRACKING: &str = "tracking";
const CHANGES_POLL: Millis = SECOND / 2;
/// A row's time of change is taken before its transaction commits. One that commits later than this after it is
/// caught only by the periodic read.
const LATE_COMMITS: Millis = 30 * SECOND;

struct Chore {
    /// Also the topic of its troubles.
    name: String,
    /// It restarts when this changes.
    version: String,
    work: BoxFuture<'static, ()>,
}

pub async fn supervise(engine: Arc<Engine>) -> Result<()> {
    let (mut running, mut worlds) = (BTreeMap::<(String, String), AbortOnDrop>::new(), engine.worlds());
    loop {
        let mut stopped = std::mem::take(&mut running);
        for Chore { name, version, work } in wanted(&engine) {
            let task = stopped
                .remove(&(name.clone(), version.clone()))
                .unwrap_or_else(|| AbortOnDrop(tokio::spawn(work).abort_handle()));
            running.insert((name, version), task);
        }
        stopped.into_keys().for_each(|(name, _)| engine.clear(&name));
        if running.keys().all(|(name, _)| name != TRACKING) {
            set_tracked_since(&engine, None);
        }
        let _ = tokio::time::timeout(time::duration(SECOND / 5), worlds.changed()).await;
    }
}

fn wanted(engine: &Arc<Engine>) -> Vec<Chore> {
    let (world, is_leader, now) = (engine.world(), engine.is_leader(), Timestamp::now());
    let mut chores = Vec::new();
    let mut add = |name: String, version: String, work: &dyn Fn(Arc<Engine>, String) -> BoxFuture<'static, ()>| {
        chores.push(Chore { work: work(engine.clone(), name.clone()), name, version });
    };
    for (name, stats) in &world.settings.stats {
        if is_leader || matches!(stats.input, StatsInput::File { .. } | StatsInput::SortedSet(_)) {
            let version = format!("{stats:?}");
            add(format!("stats {name}"), version, &|engine, topic| {
                inputs::follow(engine, topic, stats.clone()).boxed()
            });
        }
    }
    for (name, keeper) in world.keepers.iter().filter(|(_, keeper)| !keeper.station.is_paused()) {
        let version = format!("{:p}", Arc::as_ptr(keeper));
        if let Some(bloom) = &keeper.cache.bloom {
            add(format!("bloom of {name}"), version.clone(), &|engine, topic| {
                rebuild_bloom(engine, topic, keeper.clone(), bloom.clone()).boxed()
            });
        }
        if let Some(query) = keeper.cache.changes.as_ref().filter(|_| is_leader) {
            add(format!("changes of {name}"), version.clone(), &|engine, topic| {
                follow_changes(engine, topic, keeper.clone(), query.clone()).boxed()
            });
        }
        let is_due = |rule: &&Arc<crate::config::Rule>| {
            is_leader && rule.calendar.phase(now).is_active() && !engine.pauses().rules.contains(&rule.name)
        };
        for rule in world.plan.rules_of(name).filter(is_due) {
            if let ListSource::Query(list) = &rule.list {
                add(format!("ids_query of {}", rule.name), format!("{version} {list:?}"), &|engine, topic| {
                    requery(engine, topic, rule.name.clone(), list.clone()).boxed()
                });
            }
        }
    }
    if is_leader && !world.keepers.is_empty() {
        let prefixes: Vec<String> = world.keepers.values().map(|keeper| keeper.cache.key.prefix().to_owned()).collect();
        let version = world.keepers.values().map(|keeper| format!("{:p}", Arc::as_ptr(keeper))).collect();
        add(TRACKING.into(), version, &|engine, _| track(engine, prefixes.clone()).boxed());
    }
    chores
}

async fn requery(engine: Arc<Engine>, topic: String, rule: String, list: IdQuery) {
    let mut run_at = engine
        .world()
        .lists
        .get(&rule)
        .filter(|known| !known.ids.is_empty())
        .map_or(0, |known| known.queried_at + list.every);
    loop {
        time::sleep(run_at - time::now()).await;
        let world = engine.world();
        let Some(rule) = world.plan.rules.get(&rule) else { return };
        let remedy = "Check the query and its table; set allow_empty = true if no ids is a proper answer";
        let succeeded =
            engine.report(&topic, Severity::Warning, engine.requery(&world, rule, &list.query).await, remedy).is_some();
        run_at = time::now() + if succeeded || world.lists.contains_key(&rule.name) { list.every } else { SECOND };
    }
}

async fn rebuild_bloom(engine: Arc<Engine>, topic: String, keeper: Arc<Keeper>, bloom: IdQuery) {
    loop {
        let built = engine.report(
            &topic,
            Severity::Warning,
            keeper.rebuild_bloom(&bloom.query).await,
            "The last filter stays in use; check the query",
        );
        time::sleep(if built.is_some() { bloom.every } else { bloom.every.min(10 * SECOND) }).await;
    }
}

/// Each poll looks back by [`LATE_COMMITS`], and acts on the changes that the last one did not show.
async fn follow_changes(engine: Arc<Engine>, topic: String, keeper: Arc<Keeper>, query: Query) {
    let (mut cursor, mut known) = (Timestamp::now(), HashSet::new());
    loop {
        let (started, mut seen, mut changed) = (Timestamp::now(), HashSet::new(), Vec::<Id>::new());
        let visit = |id: &str, rest: &[Cell]| {
            let change = rest
                .iter()
                .fold(xxhash_rust::xxh3::xxh3_64(id.as_bytes()), |sum, cell| sum.rotate_left(7) ^ cell.digest());
            changed.extend((seen.insert(change) && !known.contains(&change)).then(|| id.into()));
            Ok(())
        };
        let polled = Reader::new(&keeper.station)
            .list_ids(&query, time::shift(cursor, -LATE_COMMITS), &keeper.space, visit)
            .await;
        if engine
            .report(&topic, Severity::Warning, polled, "Changed rows wait for their periodic read; check the query")
            .is_some()
        {
            (cursor, known) = (started, seen);
            let (mut agenda, now) = (keeper.edit(), time::now());
            changed.iter().for_each(|id| agenda.invalidate(id, now));
        }
        // A slow poll may take at most a fifth of one worker's time.
        time::sleep(CHANGES_POLL.max(4 * (Timestamp::now().as_millisecond() - started.as_millisecond())).min(MINUTE))
            .await;
    }
}

fn set_tracked_since(engine: &Engine, since: Option<Millis>) {
    engine.world().keepers.values().for_each(|keeper| keeper.agenda().set_tracked_since(since));
}

async fn track(engine: Arc<Engine>, prefixes: Vec<String>) {
    let (prefixes, mut was_refused) = (prefixes.iter().map(String::as_str).collect::<Vec<_>>(), false);
    loop {
        let listener = engine.clone();
        let notice = move |notice: Notice| match notice {
            Notice::Changed(keys) => listener.world().keepers.values().for_each(|keeper| keeper.notice(&keys)),
            Notice::Everything => {
                set_tracked_since(&listener, Some(time::now()));
                listener.world().keepers.values().for_each(|keeper| keeper.edit().survey());
            }
        };
        set_tracked_since(&engine, None);
        let Err(error) = engine.redis.track(&prefixes, notice).await;
        set_tracked_since(&engine, None);
        if error.refused && !std::mem::replace(&mut was_refused, true) {
            tracing::info!("Redis does not allow client tracking, so deleted keys are found by a sweep: {error}");
        }
        time::sleep(if error.refused { MINUTE } else { SECOND / 5 }).await;
    }
}
