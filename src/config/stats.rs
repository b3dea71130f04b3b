//! A `[stats]` table, checked.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use regex::Regex;

use super::document::Place;
use super::settings_file::StatsTable;
use super::{SourceSettings, cache};
use crate::key::Template;
use crate::problem::Problem;
use crate::source::{Parameter, Query};
use crate::time::{MINUTE, Millis, SECOND};

#[derive(Debug, Clone)]
pub struct Stats {
    pub input: StatsInput,
    pub every: Millis,
    pub sample_rate: f64,
}

#[derive(Debug, Clone)]
pub enum StatsInput {
    File { path: PathBuf, pattern: Option<Regex>, key: Option<Template> },
    Http,
    SortedSet(String),
    Query { source: String, query: Query },
    Monitor { burst: Millis },
    HotKeys { burst: Millis },
}

pub(super) fn stats_input(
    table: StatsTable,
    sources: &BTreeMap<String, Arc<SourceSettings>>,
    place: &Place,
) -> Result<Stats, Problem> {
    place.check_name()?;
    let sample_rate = table.sample_rate.unwrap_or(1.0);
    place.require((1e-9..=1.0).contains(&sample_rate), "sample_rate", "this is not a share", "Write 0.01 for 1%")?;
    let every =
        place.duration("every", &table.every, 100)?.unwrap_or(if table.query.is_some() { MINUTE } else { SECOND });
    let burst = place.duration("burst", &table.burst, 10)?.unwrap_or(50.min(every / 10));
    let remedy = "Use at most 250ms, and at most a tenth of every";
    place.require(burst <= 250 && burst * 10 <= every, "burst", "sampling slows Redis while it is on", remedy)?;
    place.require(table.query.is_some() == table.source.is_some(), "", "query and source go together", "Give both")?;
    place.require(table.pattern.is_none() || table.file.is_some(), "pattern", "only a file has lines", "Remove it")?;

    let pattern = table.pattern.as_deref().map(Regex::new).transpose();
    let pattern = pattern.map_err(|error| place.problem("pattern", error, "Correct the regular expression"))?;
    let grouped = pattern.as_ref().is_none_or(|pattern| pattern.captures_len() > 1);
    place.require(grouped, "pattern", "it has no group", "Put the key, or its id, in parentheses")?;
    let key = table.key.as_deref().map(Template::parse).transpose();
    let key = key.map_err(|cause| place.problem("key", cause, "Write it like \"product:{id}\""))?;
    for name in key.iter().flat_map(Template::names) {
        let named = pattern.iter().flat_map(Regex::capture_names).any(|group| group == Some(name));
        place.require(named, "key", format!("pattern has no group {name}"), format!("Name one: (?<{name}>...)"))?;
    }

    let query = table.query.zip(table.source).map(|(sql, source)| {
        let unknown = || place.problem("source", "there is no such source", "Name one of this file's [source] tables");
        let query = cache::query(&sql, "query", &[Parameter::Now], sources.get(&source).ok_or_else(unknown)?, place)?;
        Ok(StatsInput::Query { source, query })
    });
    let inputs = [
        table.file.map(|file| StatsInput::File { path: place.path(file), pattern, key }),
        table.http.then_some(StatsInput::Http),
        table.sorted_set.map(StatsInput::SortedSet),
        query.transpose()?,
        table.monitor.then_some(StatsInput::Monitor { burst }),
        table.hotkeys.then_some(StatsInput::HotKeys { burst }),
    ];
    let mut inputs = inputs.into_iter().flatten();
    match (inputs.next(), inputs.next()) {
        (Some(input), None) => Ok(Stats { input, every, sample_rate }),
        _ => Err(place.problem(
            "",
            "it needs exactly one input",
            "Give file, http, sorted_set, query, monitor or hotkeys",
        )),
    }
}
