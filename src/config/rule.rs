//! A `[keep]` table, checked and with defaults filled in.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use jiff::tz::TimeZone;

use super::cache::{self, Cache, Fetch, IdQuery};
use super::document::Place;
use super::schedule_file::{HotTable, IdPart, KeepTable, OneOrMany, TimeText};
use super::settings::Settings;
use crate::calendar::{self, Calendar, Recurrence, Times, Window, Windows};
use crate::problem::Problem;
use crate::source::Parameter;
use crate::time::{MINUTE, Millis, SECOND};
use crate::whitelist::{IdList, Reading};

pub struct Rule {
    pub name: String,
    pub place: Place,
    pub cache: Arc<Cache>,
    pub list: ListSource,
    /// How the rule's whitelist, or a file fed to it, is read.
    pub reading: Reading,
    pub allow_empty: bool,
    pub calendar: Calendar,
    pub refresh: Option<Millis>,
    pub hold: bool,
    pub max_missing: f64,
}

#[derive(Debug, Clone, PartialEq)]
pub enum ListSource {
    File(PathBuf),
    /// Rows of one value for each placeholder, or of one whole key.
    Inline(Vec<Vec<String>>),
    Query(IdQuery),
    Hot(Hot),
    /// `keepwarm feed` supplies the list.
    Fed,
    /// The cache has just one key.
    Single,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Hot {
    pub top: usize,
    pub min_rate: f64,
    pub half_life: Millis,
}

impl Rule {
    /// An empty list is more likely a slip than meant, unless the rule says so.
    pub fn admits(&self, ids: &IdList) -> bool {
        self.allow_empty || !ids.is_empty()
    }

    pub(super) fn check(
        name: String,
        mut table: KeepTable,
        place: Place,
        caches: &BTreeMap<String, Arc<Cache>>,
        settings: &Settings,
    ) -> Result<Self, Problem> {
        place.check_name()?;
        let Some(cache) = caches.get(&table.cache).cloned() else {
            let known: Vec<&str> = caches.keys().map(String::as_str).collect();
            let remedy =
                format!("Name one of the caches ({}), or add a [cache.{}] table", known.join(", "), table.cache);
            return Err(place.problem("cache", format!("there is no cache {:?}", table.cache), remedy));
        };
        let max_missing = table.max_missing.unwrap_or(0.05);
        place.require((0.0..=1.0).contains(&max_missing), "max_missing", "this is not a share", "Write 0.05 for 5%")?;
        let ends = table.until.is_some() || table.cron.is_some();
        place.require(
            ends || !table.hold,
            "hold",
            "the rule has no end for TTLs to outlast",
            "Add until, or remove hold",
        )?;
        Ok(Self {
            name,
            list: list(&mut table, &cache, settings, &place)?,
            reading: reading(&mut table, &cache, &place)?,
            allow_empty: table.allow_empty,
            calendar: calendar(&mut table, &place)?,
            refresh: place.duration("refresh", &table.refresh, 500)?,
            hold: table.hold,
            max_missing,
            cache,
            place,
        })
    }
}

fn list(table: &mut KeepTable, cache: &Cache, settings: &Settings, place: &Place) -> Result<ListSource, Problem> {
    place.require(
        table.every.is_none() || table.ids_query.is_some(),
        "every",
        "it applies to ids_query",
        "Use refresh to re-read values",
    )?;
    let query = table.ids_query.as_ref().map(|sql| -> Result<_, Problem> {
        let is_sql = matches!(cache.fetch, Fetch::Query(_));
        place.require(is_sql, "ids_query", "the cache's source is not a database", "Use a whitelist")?;
        let query = cache::query(sql, "ids_query", &[Parameter::Now], &settings.sources[&cache.source], place)?;
        Ok(ListSource::Query(IdQuery {
            query,
            every: place.duration("every", &table.every, SECOND)?.unwrap_or(MINUTE),
        }))
    });
    let row = |id: OneOrMany<IdPart>| id.into_vec().into_iter().map(IdPart::into_text).collect();
    let lists = [
        table.whitelist.as_ref().map(|file| ListSource::File(place.path(file))),
        table.ids.take().map(|ids| ListSource::Inline(ids.into_iter().map(row).collect())),
        query.transpose()?,
        table.hot.as_ref().map(|table| hot(table, settings, place)).transpose()?,
    ];
    let mut lists = lists.into_iter().flatten();
    match (lists.next(), lists.next(), cache.key.names().is_empty()) {
        (_, Some(_), _) => {
            Err(place.problem("", "it has several lists", "Keep one of whitelist, ids, ids_query and hot"))
        }
        (Some(_), _, true) => {
            Err(place.problem("", "the cache's key has no placeholder to list ids for", "Remove the list"))
        }
        (None, _, true) => Ok(ListSource::Single),
        (list, _, false) => Ok(list.unwrap_or(ListSource::Fed)),
    }
}

fn hot(table: &HotTable, settings: &Settings, place: &Place) -> Result<ListSource, Problem> {
    place.require((1..=1_000_000).contains(&table.top), "hot", "top is out of range", "Use 1 to 1000000")?;
    let min_rate = table.min_rate.unwrap_or(0.0);
    place.require(min_rate >= 0.0, "hot", "min_rate is negative", "Give accesses per second")?;
    let fed = !settings.stats.is_empty() || settings.http.is_some();
    place.require(fed, "hot", "no access stats come in", "Add a [stats] or [http] table to keepwarm.toml")?;
    let half_life = place.duration("hot", &table.half_life, SECOND)?.unwrap_or(5 * MINUTE);
    Ok(ListSource::Hot(Hot { top: table.top as usize, min_rate, half_life }))
}

fn reading(table: &mut KeepTable, cache: &Cache, place: &Place) -> Result<Reading, Problem> {
    let columns = table.column.take().map_or_else(Vec::new, OneOrMany::into_vec);
    let parts = cache.key.names().len();
    let remedy = "Name one column for each placeholder, or one that holds whole keys";
    place.require(
        columns.len() <= 1 || columns.len() == parts,
        "column",
        format!("the key has {parts} placeholders"),
        remedy,
    )?;
    let label = table.encoding.as_deref().unwrap_or("utf-8");
    let encoding = encoding_rs::Encoding::for_label(label.as_bytes()).ok_or_else(|| {
        place.problem("encoding", format!("{label:?} is not an encoding"), "Use a name such as \"gbk\"")
    })?;
    Ok(Reading { columns, sheet: table.sheet.take(), encoding })
}

fn calendar(table: &mut KeepTable, place: &Place) -> Result<Calendar, Problem> {
    let zone = place.zone("timezone", &table.timezone)?;
    let instant = |setting, TimeText(text): &TimeText| {
        calendar::parse_time(text, zone.as_ref()).map_err(|(cause, remedy)| place.problem(setting, cause, remedy))
    };
    let recurrence = |setting, text: &str| {
        let zone = zone.clone().ok_or_else(|| place.problem(setting, "the time has no zone", calendar::ADD_ZONE))?;
        let remedy = "Write minute, hour, day, month and weekday as in crontab: \"0 20 * * FRI\"";
        Recurrence::parse(text, zone).map_err(|cause| place.problem(setting, cause, remedy))
    };
    let from = table.from.as_ref().map(|text| instant("from", text)).transpose()?;
    let until = table.until.as_ref().map(|text| instant("until", text)).transpose()?;
    let ordered = from.zip(until).is_none_or(|(from, until)| from < until);
    place.require(ordered, "until", "until is not after from", "Correct one of the two")?;
    let windows = match (&table.cron, place.duration("duration", &table.duration, SECOND)?) {
        (None, None) => Windows::Once(Window { from, until }),
        (Some(cron), Some(duration)) if from.or(until).is_none() => {
            Windows::Recurring { opens: recurrence("cron", cron)?, duration }
        }
        _ => {
            return Err(place.problem(
                "cron",
                "the window is not well formed",
                "Use from and until, or cron and duration",
            ));
        }
    };
    let opens = from.is_some() || table.cron.is_some();
    place.require(
        opens || table.lead.is_none(),
        "lead",
        "the rule has no opening to lead up to",
        "Add from or cron",
    )?;

    let mut refresh_at = Vec::new();
    for time in table.refresh_at.take().map_or_else(Vec::new, OneOrMany::into_vec) {
        let is_cron = time.0.split_whitespace().count() >= 5 || time.0.starts_with('@');
        refresh_at.push(if is_cron {
            Times::Recurring(recurrence("refresh_at", &time.0)?)
        } else {
            Times::Once(instant("refresh_at", &time)?)
        });
    }
    let lead = place.duration("lead", &table.lead, 0)?.unwrap_or(0);
    Ok(Calendar { windows, lead, refresh_at, has_zone: zone.is_some(), zone: zone.unwrap_or(TimeZone::UTC) })
}
