//! From a plan to a [`World`]: sources are asked about the queries, and the lists are read. Nothing in force changes.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use futures_util::future::try_join_all;

use super::{Engine, Supply, World};
use crate::config::{Cache, Plan, Settings};
use crate::problem::Problem;
use crate::refresh::{Keeper, Limits, Reader, Station};
use crate::source::{ColumnKind, Fault, Shape, Source, SourceError, find_column};
use crate::state::{State, Topic};
use crate::time::{self, SECOND};
use crate::value::Encoder;

/// How much a load may rely on what is stored or already in force.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Basis {
    /// Not at all: every source is asked and every list is read.
    Fresh,
    /// Files are read. What is known stands in for a source that does not answer.
    Files,
    /// The stored lists too.
    LastGood,
}

impl Basis {
    pub(super) fn is_lenient(self) -> bool {
        self != Self::Fresh
    }
}

/// What the source said about this very cache before.
pub async fn known_shape(state: &State, cache: &Cache) -> Option<Shape> {
    let (fingerprint, shape): (u64, Shape) = state.fact(Topic::Shape, &cache.name).await.ok()??;
    (fingerprint == cache.fingerprint).then_some(shape)
}

impl Engine {
    /// A fault in the files is a [`Problem`].
    pub async fn prepare(&self, settings: Arc<Settings>, plan: Plan, basis: Basis) -> Result<World> {
        let sources = self.supplies(&settings)?;
        let (mut keepers, mut pending, mut lists) = (BTreeMap::new(), BTreeMap::new(), BTreeMap::new());
        let mut asked = Vec::new();
        for cache in plan.caches.values() {
            asked.push(self.keeper_for(cache, &sources[&cache.source], basis));
        }
        for (name, keeper) in plan.caches.keys().zip(try_join_all(asked).await?) {
            match keeper {
                Ok(keeper) => drop(keepers.insert(name.clone(), keeper)),
                Err(error) => drop(pending.insert(name.clone(), error)),
            }
        }
        for rule in plan.rules.values() {
            if let Some(keeper) = keepers.get(&rule.cache.name)
                && let Some(list) = self.load_list(rule, keeper, &sources[&rule.cache.source], basis).await?
            {
                lists.insert(rule.name.clone(), list);
            } else if pending.contains_key(&rule.cache.name) && rule.calendar.window(jiff::Timestamp::now()).is_some() {
                // What is wrong with a list whatever its ids' type need not wait for the source.
                super::offline_list(rule, &crate::key::KeySpace::untyped(&rule.cache.key), None).await?;
            }
        }
        Ok(World { settings, plan: Arc::new(plan), sources, keepers, pending, lists })
    }

    fn supplies(&self, settings: &Arc<Settings>) -> Result<BTreeMap<String, Supply>, Problem> {
        let world = self.world();
        if Arc::ptr_eq(settings, &world.settings) && !world.sources.is_empty() {
            return Ok(world.sources.clone());
        }
        let mut supplies = BTreeMap::new();
        for (name, source) in &settings.sources {
            let source = Arc::new(Source::new(source)?);
            let limits = Limits::of(&source)?;
            let start = || {
                let station = Station::new(source.clone(), limits);
                tokio::spawn(
                    self.stopping.clone().run_until_cancelled_owned(station.clone().dispatch(self.passes.clone())),
                );
                station
            };
            let station = self.stations.lock().entry(name.clone()).or_insert_with(start).clone();
            supplies.insert(name.clone(), Supply { source, limits, station });
        }
        Ok(supplies)
    }

    /// The keeper in force if nothing about the cache has changed, or else a new one that has not started. The inner
    /// error means that the source must answer first.
    async fn keeper_for(
        &self,
        cache: &Arc<Cache>,
        supply: &Supply,
        basis: Basis,
    ) -> Result<Result<Arc<Keeper>, SourceError>, Problem> {
        supply.source.admit(cache)?;
        let is_unchanged = |keeper: &&Arc<Keeper>| {
            keeper.cache.fingerprint == cache.fingerprint && keeper.station.source().address == supply.source.address
        };
        if let Some(keeper) = self.world().keepers.get(&cache.name).filter(is_unchanged).filter(|_| basis.is_lenient())
        {
            return Ok(Ok(keeper.clone()));
        }
        let known = known_shape(&self.state, cache).await.filter(|_| basis.is_lenient());
        // Keys may be waiting to be extended, so a source that is known is not waited for.
        let shape = match known {
            Some(known) => match tokio::time::timeout(time::duration(SECOND / 2), describe(cache, supply)).await {
                Ok(Ok(Ok(shape))) => Ok(shape),
                _ => Ok(known),
            },
            None => describe(cache, supply).await?,
        };
        Ok(shape.map(|shape| Keeper::new(cache.clone(), Arc::new(shape), supply.station.clone(), self.redis.clone())))
    }
}

async fn describe(cache: &Cache, supply: &Supply) -> Result<Result<Shape, SourceError>, Problem> {
    let (place, names) = (&cache.place, cache.key.names());
    let mut reader = Reader::on(&supply.station, supply.source.clone());
    let sort = |setting, result: Result<Shape, SourceError>| match result {
        Err(error) if matches!(error.fault, Fault::Invalid | Fault::Data) => {
            Err(place.problem(setting, error, format!("Correct it for the database of source {}", cache.source)))
        }
        result => Ok(result),
    };
    let shape = match sort("query", reader.describe_cache(cache).await)? {
        Ok(shape) => shape,
        waiting => return Ok(waiting),
    };
    Encoder::new(&cache.style, &shape.columns)
        .map_err(|(setting, cause, remedy)| place.problem(setting, cause, remedy))?;
    for name in names {
        let kind = find_column(&shape.columns, name).map(|column| shape.columns[column].kind);
        let is_usable = !matches!(kind, Some(ColumnKind::Json | ColumnKind::Local | ColumnKind::Unsupported));
        place.require(
            is_usable,
            "key",
            format!("{{{name}}} is neither a number nor text"),
            "Select it as text, spelt as it is in the key",
        )?;
    }
    let has_version = cache.version.as_ref().is_none_or(|name| find_column(&shape.columns, name).is_some());
    place.require(
        has_version,
        "version",
        "the query has no such column",
        "Select it, and list it in omit if the value should not have it",
    )?;

    let others = [
        ("changes", cache.changes.as_ref(), names.len() + 1),
        ("bloom", cache.bloom.as_ref().map(|bloom| &bloom.query), names.len()),
    ];
    for (setting, query, columns) in others {
        let Some(query) = query else { continue };
        match sort(setting, reader.describe(query, &[]).await)? {
            Ok(found) => {
                let remedy = if setting == "changes" {
                    "Select the id and then the time of the change"
                } else {
                    "Select the id"
                };
                place.require(
                    found.columns.len() >= columns,
                    setting,
                    format!("it needs {columns} columns"),
                    remedy,
                )?;
            }
            waiting => return Ok(waiting),
        }
    }
    Ok(Ok(shape))
}
