//! Gets each rule its list: from its file, its query or its feed, or the last good one.

use std::fmt::Display;
use std::sync::Arc;

use anyhow::Result;
use jiff::Timestamp;

use super::list::{List, describe, origin};
use super::{Basis, Engine, Supply, World};
use crate::calendar::Phase;
use crate::config::{FileVersion, ListSource, Rule};
use crate::key::{self, KeySpace};
use crate::problem::{Problem, quote};
use crate::refresh::{Keeper, Reader};
use crate::source::{Fault, Query, SourceError};
use crate::state::{Feed, State};
use crate::time;
use crate::whitelist::{self, IdList, ListBuilder};

/// The list of a rule that needs no source for it, and None for any other.
pub async fn offline_list(rule: &Arc<Rule>, space: &KeySpace, state: Option<&State>) -> Result<Option<IdList>> {
    let ids = match &rule.list {
        ListSource::Single => IdList::single(),
        ListSource::Inline(rows) => {
            let line = rule.place.line("ids").unwrap_or(0) as u32;
            whitelist::inline(rows, line, space)
                .map_err(|fault| rule.place.problem("ids", fault.cause, fault.remedy))?
        }
        ListSource::File(path) => {
            let (path, rule, space) = (path.clone(), rule.clone(), space.clone());
            let read = move || {
                let missing = |problem: Problem| {
                    if path.exists() {
                        problem
                    } else {
                        rule.place.problem(
                            "whitelist",
                            format!("{} does not exist", path.display()),
                            "Correct the path, which starts at this file's folder",
                        )
                    }
                };
                whitelist::parse(&path, &whitelist::read_bytes(&path).map_err(missing)?, &rule.reading, &space)
            };
            tokio::task::spawn_blocking(read).await??
        }
        ListSource::Fed => {
            let Some(state) = state else { return Ok(None) };
            return Ok(checked_feed(rule, space, state).await?.map(|feed| feed.ids));
        }
        ListSource::Query(_) | ListSource::Hot(_) => return Ok(None),
    };
    let remedy = "Put the ids back; if none are meant, remove the rule or set allow_empty = true";
    match &rule.list {
        _ if rule.admits(&ids) => Ok(Some(ids)),
        ListSource::File(path) => {
            Err(Problem::new(path, None, format!("the list of rule {} is empty", rule.name), remedy).into())
        }
        _ => Err(rule.place.problem("ids", "the list is empty", remedy).into()),
    }
}

async fn checked_feed(rule: &Rule, space: &KeySpace, state: &State) -> Result<Option<Feed>> {
    let feed = state.feed(&rule.name, 0).await?;
    let remedy = "Give the rule a new name and feed it again, or restore the cache's key";
    match feed.as_ref().and_then(|feed| feed.ids.first_misfit(space)) {
        Some(misfit) => Err(rule.place.problem("", format!("its fed list no longer fits: {misfit}"), remedy).into()),
        None => Ok(feed),
    }
}

/// One rule's list being loaded.
struct Loading<'a> {
    engine: &'a Engine,
    rule: &'a Arc<Rule>,
    space: &'a KeySpace,
    supply: &'a Supply,
    basis: Basis,
    origin: String,
    /// The list in force, if it has the same origin.
    current: Option<Arc<List>>,
}

impl Loading<'_> {
    async fn load(&self) -> Result<Option<Arc<List>>> {
        let (Self { engine, rule, space, supply, .. }, now) = (self, Timestamp::now());
        let has_ended = rule.calendar.phase(now) == Phase::Ended;
        match &rule.list {
            // A rule that has ended needs no list, but for a while its keys may still be owed a last read.
            _ if has_ended && super::terms(rule, 0, false, now).is_none() => Ok(None),
            ListSource::File(_) | ListSource::Query(_) if has_ended => self.current_or_stored().await,
            ListSource::File(path) => self.load_file(FileVersion::of(path)).await,
            ListSource::Query(list) => self.load_query(&list.query).await,
            ListSource::Fed => {
                let feed = checked_feed(rule, space, &engine.state).await?;
                Ok(feed.map(|feed| self.share(List::fed(rule, space, &feed, supply.limits))))
            }
            _ => Ok(offline_list(rule, space, None).await?.map(|ids| self.share(self.list_of(&ids)))),
        }
    }

    async fn load_file(&self, file_version: Option<FileVersion>) -> Result<Option<Arc<List>>> {
        let (rule, world) = (self.rule, self.engine.world());
        let reads_alike = |old: &Arc<Rule>| old.reading == rule.reading && old.allow_empty == rule.allow_empty;
        let is_unchanged = world.plan.rules.get(&rule.name).is_some_and(reads_alike)
            && self.current.as_ref().is_some_and(|list| file_version.is_some() && list.file_version == file_version);
        if self.basis.is_lenient() && is_unchanged {
            return Ok(self.current.clone());
        } else if self.basis == Basis::LastGood
            && let Some(list) = self.stored().await?
        {
            return Ok(Some(list));
        }
        let ids = offline_list(rule, self.space, None).await?;
        Ok(ids.map(|ids| self.share(List { file_version, ..self.list_of(&ids) })))
    }

    async fn load_query(&self, query: &Query) -> Result<Option<Arc<List>>> {
        let Self { engine, rule, space, supply, basis, .. } = self;
        if basis.is_lenient()
            && let Some(list) = self.current_or_stored().await?
        {
            return Ok(Some(list));
        }
        let is_edited = engine.state.has_other_list(&rule.name, &self.origin).await?;
        let refuse = |cause: &dyn Display, remedy| Err(rule.place.problem("ids_query", cause, remedy).into());
        match query_ids(rule, query, space, &mut Reader::on(&supply.station, supply.source.clone())).await {
            Ok(ids) if is_edited && !rule.admits(&ids) => refuse(
                &"it gives no ids, and would replace a list that has some",
                "Correct it, or set allow_empty = true",
            ),
            Ok(ids) => Ok(Some(self.share(List { queried_at: time::now(), ..self.list_of(&ids) }))),
            Err(error) if matches!(error.fault, Fault::Invalid | Fault::Data) => {
                refuse(&error, "Correct the query; it gives one column for each placeholder of the key")
            }
            // No keys are lost by waiting for the daemon to run it again.
            Err(_) if basis.is_lenient() && !is_edited => Ok(None),
            Err(error) => anyhow::bail!("ids_query of rule {}: {error}", rule.name),
        }
    }

    async fn current_or_stored(&self) -> Result<Option<Arc<List>>> {
        if self.current.is_some() { Ok(self.current.clone()) } else { self.stored().await }
    }

    async fn stored(&self) -> Result<Option<Arc<List>>> {
        let stored = self.engine.state.last_list(&self.rule.name, &self.origin).await?;
        Ok(stored.map(|ids| self.share(self.list_of(&ids))))
    }

    fn list_of(&self, ids: &IdList) -> List {
        tokio::task::block_in_place(|| List::new(self.rule, self.space, ids, describe(self.rule), self.supply.limits))
    }

    /// The same ids keep their allocation, by which the scheduler knows that nothing has changed.
    fn share(&self, list: List) -> Arc<List> {
        let same = self.current.as_ref().map(|current| current.ids.clone()).filter(|ids| *ids == list.ids);
        Arc::new(List { ids: same.unwrap_or(list.ids), ..list })
    }
}

impl Engine {
    pub(super) async fn load_list(
        &self,
        rule: &Arc<Rule>,
        keeper: &Keeper,
        supply: &Supply,
        basis: Basis,
    ) -> Result<Option<Arc<List>>> {
        let (space, origin) = (&keeper.space, origin(rule, &keeper.space));
        let current = self.world().lists.get(&rule.name).filter(|list| list.origin == origin).cloned();
        Loading { engine: self, rule, space, supply, basis, origin, current }.load().await
    }

    /// Runs a rule's `ids_query` again. An empty result leaves the last list in force, and is an error.
    pub async fn requery(&self, world: &World, rule: &Arc<Rule>, query: &Query) -> Result<()> {
        let keeper = world.keeper(&rule.cache.name)?;
        let ids = query_ids(rule, query, &keeper.space, &mut Reader::new(&keeper.station)).await?;
        anyhow::ensure!(rule.admits(&ids), "it gave no ids, so the last list stays in force");
        let list = List::new(rule, &keeper.space, &ids, describe(rule), keeper.station.budget.limits());
        let _editing = self.editing.lock().await;
        let world = self.world();
        let is_in_force = world.plan.rules.get(&rule.name).is_some_and(|current| Arc::ptr_eq(current, rule));
        if is_in_force && world.lists.get(&rule.name).is_none_or(|current| current.digest != list.digest) {
            let list = self.set_list(&rule.name, list);
            self.state.save_list(&list.stored(&rule.name)).await?;
        }
        Ok(())
    }

    /// The caller holds `editing`.
    pub fn set_list(&self, rule: &str, list: List) -> Arc<List> {
        let list = Arc::new(list);
        self.world.send_modify(|world| _ = Arc::make_mut(world).lists.insert(rule.to_owned(), list.clone()));
        self.apply_rules();
        list
    }
}

async fn query_ids(
    rule: &Rule,
    query: &Query,
    space: &KeySpace,
    reader: &mut Reader<'_>,
) -> Result<IdList, SourceError> {
    // Before a window opens, the list is the one that it will open with.
    let instant = rule.calendar.opening_or(Timestamp::now());
    let (mut list, mut row) = (ListBuilder::default(), 0);
    let add = |id: &str, _: &[crate::source::Cell]| {
        row += 1;
        // Empty text names no key, any more than NULL does.
        if id.is_empty() {
            return Ok(());
        }
        space
            .check(id)
            .map_err(|cause| SourceError::invalid(format!("in row {row}, the id {} {cause}", quote(&key::show(id)))))?;
        list.push(id, row).map_err(|fault| SourceError::invalid(fault.cause))
    };
    reader.list_ids(query, instant, space, add).await?;
    list.finish().map_err(|fault| SourceError::invalid(fault.cause))
}
