//! Gets each rule its list: from its file, its query or its feed, or the last good one.

use std::sync::Arc;

use anyhow::Result;
use jiff::Timestamp;

use super::{Basis, Engine, Supply, World};
use crate::calendar::Phase;
use crate::config::{FileVersion, ListSource, Rule};
use crate::key::{self, KeySpace};
use crate::problem::{Problem, quote};
use crate::refresh::{Keeper, Limits, Reader};
use crate::source::{Fault, Query, SourceError};
use crate::state::{Feed, LastList, State};
use crate::time::{self, Millis};
use crate::whitelist::{self, IdList, ListBuilder};

pub struct List {
    /// In warming order.
    pub ids: Arc<IdList>,
    /// What it was read from, for people.
    pub name: String,
    /// Does not depend on the order of the ids, so two instances can compare lists.
    pub digest: u64,
    /// When its query ran, if in this process.
    pub queried_at: Millis,
    /// What it was read from and for. A list stands in for another only if this is the same.
    origin: String,
    /// When it was read.
    file_version: Option<FileVersion>,
}

impl List {
    fn new(rule: &Rule, space: &KeySpace, ids: &IdList, name: String, limits: Limits) -> Self {
        let digest = ids.iter().fold(0u64, |sum, id| sum.wrapping_add(xxhash_rust::xxh3::xxh3_64(id.as_bytes())));
        Self {
            ids: Arc::new(ids.in_warming_order(limits.batch, limits.rate)),
            name,
            digest,
            queried_at: 0,
            origin: origin(rule, space),
            file_version: None,
        }
    }

    pub fn fed(rule: &Rule, space: &KeySpace, feed: &Feed, limits: Limits) -> Self {
        Self::new(rule, space, &feed.ids, format!("feed version {} ({})", feed.version, feed.file), limits)
    }

    pub(super) fn stored<'a>(&'a self, rule: &'a str) -> LastList<'a> {
        LastList { rule, origin: &self.origin, ids: &self.ids }
    }
}

fn origin(rule: &Rule, space: &KeySpace) -> String {
    let from = match &rule.list {
        ListSource::File(path) => format!(
            "{} {} {}",
            path.display(),
            rule.reading.columns.join(","),
            rule.reading.sheet.as_deref().unwrap_or("")
        ),
        ListSource::Query(list) => format!("{} {}", rule.cache.source, list.query.render(|sql, _| sql.push('?'))),
        _ => String::new(),
    };
    format!("{} {} {from}", space.template.text(), serde_json::json!(space.kinds))
}

fn describe(rule: &Rule) -> String {
    match &rule.list {
        ListSource::File(path) => path.display().to_string(),
        ListSource::Query(_) => "ids_query".into(),
        _ => rule.place.file().display().to_string(),
    }
}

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
        _ if !ids.is_empty() || rule.allow_empty => Ok(Some(ids)),
        ListSource::File(path) => {
            Err(Problem::new(path, None, format!("the list of rule {} is empty", rule.name), remedy).into())
        }
        _ => Err(rule.place.problem("ids", "the list is empty", remedy).into()),
    }
}

/// The key may have been edited since the list was fed.
async fn checked_feed(rule: &Rule, space: &KeySpace, state: &State) -> Result<Option<Feed>> {
    let feed = state.feed(&rule.name, 0).await?;
    if let Some((id, cause)) =
        feed.iter().flat_map(|feed| feed.ids.iter()).find_map(|id| Some((id, space.check(id).err()?)))
    {
        let cause = format!("its fed id {} {cause}", quote(&key::show(id)));
        return Err(rule
            .place
            .problem("", cause, "Give the rule a new name and feed it again, or restore the cache's key")
            .into());
    }
    Ok(feed)
}

impl Engine {
    pub(super) async fn load_list(
        &self,
        rule: &Arc<Rule>,
        keeper: &Keeper,
        supply: &Supply,
        basis: Basis,
    ) -> Result<Option<Arc<List>>> {
        let (space, limits, origin) = (&keeper.space, supply.limits, origin(rule, &keeper.space));
        let current = self.world().lists.get(&rule.name).filter(|list| list.origin == origin).cloned();
        let version = if let ListSource::File(path) = &rule.list { FileVersion::of(path) } else { None };
        let last_good = async || -> Result<_> {
            let stored = self.state.last_list(&rule.name, &origin).await?;
            Ok(stored.map(|ids| List::new(rule, space, &ids, describe(rule), limits)))
        };
        let has_ended = rule.calendar.phase(Timestamp::now()) == Phase::Ended;
        let is_same_reading = self
            .world()
            .plan
            .rules
            .get(&rule.name)
            .is_some_and(|old| old.reading == rule.reading && old.allow_empty == rule.allow_empty);
        let list = match &rule.list {
            // A rule that has ended needs no list, but for a while its keys may still be owed a last read.
            _ if has_ended && super::terms(rule, 0, false, Timestamp::now()).is_none() => None,
            ListSource::File(_) | ListSource::Query(_) if has_ended && current.is_some() => return Ok(current),
            ListSource::File(_) | ListSource::Query(_) if has_ended => last_good().await?,
            ListSource::File(_)
                if basis != Basis::Fresh
                    && is_same_reading
                    && current.as_ref().is_some_and(|list| version.is_some() && list.file_version == version) =>
            {
                return Ok(current);
            }
            ListSource::File(_)
                if basis == Basis::LastGood
                    && let Some(list) = last_good().await? =>
            {
                Some(list)
            }
            ListSource::Query(_) if basis != Basis::Fresh && current.is_some() => return Ok(current),
            ListSource::Query(_)
                if basis.is_lenient()
                    && let Some(list) = last_good().await? =>
            {
                Some(list)
            }
            ListSource::Query(list) => {
                match query_ids(rule, &list.query, space, &mut Reader::on(&supply.station, supply.source.clone())).await
                {
                    Ok(ids) => {
                        Some(List { queried_at: time::now(), ..List::new(rule, space, &ids, describe(rule), limits) })
                    }
                    Err(error) if matches!(error.fault, Fault::Invalid | Fault::Data) => {
                        return Err(rule
                            .place
                            .problem(
                                "ids_query",
                                error,
                                "Correct the query; it gives one column for each placeholder of the key",
                            )
                            .into());
                    }
                    // The daemon runs it again on its interval.
                    Err(_) if basis.is_lenient() => None,
                    Err(error) => anyhow::bail!("ids_query of rule {}: {error}", rule.name),
                }
            }
            ListSource::Fed => {
                checked_feed(rule, space, &self.state).await?.map(|feed| List::fed(rule, space, &feed, limits))
            }
            _ => match offline_list(rule, space, None).await? {
                Some(ids) => {
                    let (rule, space) = (rule.clone(), space.clone());
                    let list =
                        tokio::task::spawn_blocking(move || List::new(&rule, &space, &ids, describe(&rule), limits));
                    Some(List { file_version: version, ..list.await? })
                }
                None => None,
            },
        };
        // The same ids keep their allocation, by which the scheduler knows that nothing has changed.
        Ok(list.map(|list| {
            let ids = current.map(|current| current.ids.clone()).filter(|ids| **ids == *list.ids).unwrap_or(list.ids);
            Arc::new(List { ids, ..list })
        }))
    }

    /// Runs a rule's `ids_query` again. An empty result leaves the last list in force, and is an error.
    pub async fn requery(&self, world: &World, rule: &Arc<Rule>, query: &Query) -> Result<()> {
        let keeper = world.keeper(&rule.cache.name)?;
        let ids = query_ids(rule, query, &keeper.space, &mut Reader::new(&keeper.station)).await?;
        anyhow::ensure!(!ids.is_empty() || rule.allow_empty, "it gave no ids, so the last list stays in force");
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
