//! A `[cache]` table, checked and with defaults filled in.

use jiff::Timestamp;
use jiff::fmt::strtime;
use jiff::tz::TimeZone;
use xxhash_rust::xxh3::xxh3_64;

use super::document::Place;
use super::schedule_file::{CacheTable, EnvelopeTable, LogicalExpiry, Marker, Preset, TextOrOff};
use super::settings::{Settings, SourceSettings};
use crate::key::Template;
use crate::problem::Problem;
use crate::scheduler::Timing;
use crate::source::{Parameter, Query};
use crate::time::{HOUR, MINUTE, Millis, SECOND};
use crate::value::{Envelope, Format, Naming, SPRING_NULL, Spring, Style, Timestamps};

pub struct Cache {
    pub name: String,
    pub place: Place,
    pub source: String,
    pub key: Template,
    pub fetch: Fetch,
    pub timing: Timing,
    pub style: Style,
    pub version: Option<String>,
    pub changes: Option<Query>,
    pub lock: Option<Template>,
    pub copies: u8,
    pub publish: Option<String>,
    pub bloom: Option<IdQuery>,
    pub max_sampled_markers: u32,
    /// Changes when any setting does, but not with comments or layout.
    pub fingerprint: u64,
}

pub enum Fetch {
    Query(Query),
    /// Appended to an HTTP source's URL.
    Path(String),
}

/// A query for ids that is run on an interval.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct IdQuery {
    pub query: Query,
    pub every: Millis,
}

impl Cache {
    pub(super) fn check(name: String, table: CacheTable, place: Place, settings: &Settings) -> Result<Self, Problem> {
        place.check_name()?;
        let Some(source) = settings.sources.get(&table.source) else {
            let known: Vec<&str> = settings.sources.keys().map(String::as_str).collect();
            let remedy = format!("Name one of keepwarm.toml's sources ({}), or add it there", known.join(", "));
            return Err(place.problem("source", format!("there is no source {:?}", table.source), remedy));
        };
        let key = Template::parse(&table.key).map_err(|cause| {
            place.problem("key", cause, "Write it like \"product:{id}\"; {{ and }} are literal braces")
        })?;
        place.require(!table.key.is_empty(), "key", "it is empty", "Write it like \"product:{id}\"")?;
        let fetch = fetch(&table, &key, source, &place)?;
        let timing = timing(&table, &place)?;
        let style = style(&table, &fetch, &timing, source, &place)?;

        let sql_only = [
            ("version", table.version.is_some()),
            ("changes", table.changes.is_some()),
            ("bloom", table.bloom.is_some()),
        ];
        for (setting, _) in sql_only.iter().filter(|(_, set)| *set) {
            let fits = matches!(fetch, Fetch::Query(_)) && !key.names().is_empty();
            place.require(fits, setting, "this needs a query and a key with a placeholder", "Remove it")?;
        }
        let cause = "with :now a value can change while its version does not";
        place.require(!fetch.is_timed() || table.version.is_none(), "version", cause, "Remove version")?;
        let copies = table.copies.unwrap_or(0);
        place.require(copies <= 64, "copies", "too many", "Use at most 64")?;

        let zone = source.zone.as_ref().and_then(TimeZone::iana_name);
        let written = serde_json::to_vec(&(&table, zone)).expect("settings serialize");
        let bloom = table.bloom.as_ref().map(|bloom| -> Result<_, Problem> {
            let every = place.duration("bloom", &bloom.every, SECOND)?.unwrap_or(10 * MINUTE);
            Ok(IdQuery { query: query(&bloom.query, "bloom", &[], source, &place)?, every })
        });
        Ok(Self {
            name,
            changes: table.changes.as_ref().map(|sql| changes(sql, source, &place)).transpose()?,
            lock: table.lock.as_ref().map(|text| lock(text, &key, &place)).transpose()?,
            bloom: bloom.transpose()?,
            source: table.source,
            key,
            fetch,
            timing,
            style,
            version: table.version,
            copies,
            publish: table.publish,
            max_sampled_markers: table.max_sampled_markers.unwrap_or(10_000),
            fingerprint: xxh3_64(&written),
            place,
        })
    }

    /// Whether values depend on `:now`, and so are staged for a window's edges.
    pub fn is_timed(&self) -> bool {
        self.fetch.is_timed()
    }
}

impl Fetch {
    fn is_timed(&self) -> bool {
        matches!(self, Self::Query(query) if query.uses(Parameter::Now))
    }
}

pub(super) fn query(
    sql: &str,
    setting: &str,
    allowed: &[Parameter],
    source: &SourceSettings,
    place: &Place,
) -> Result<Query, Problem> {
    let query = Query::parse(sql, allowed).map_err(|(cause, remedy)| place.problem(setting, cause, remedy))?;
    let zoned = source.zone.is_some() || !(query.uses(Parameter::Now) || query.uses(Parameter::Since));
    let remedy = format!("Set timezone under [source.{}] to the zone of the database's times", source.name);
    place.require(zoned, setting, "it compares times, and the source has no timezone", remedy)?;
    Ok(query)
}

fn fetch(table: &CacheTable, key: &Template, source: &SourceSettings, place: &Place) -> Result<Fetch, Problem> {
    let Some(sql) = &table.query else { return Ok(Fetch::Path(table.path.clone().unwrap_or_default())) };
    place.require(table.path.is_none(), "path", "query is also set", "Use query for a database, or path for HTTP")?;
    let query = query(sql, "query", &[Parameter::Ids, Parameter::Now], source, place)?;
    match (key.names(), query.uses(Parameter::Ids)) {
        ([], true) => {
            Err(place.problem("query", "it uses :ids, but the key has no placeholder", "Add one to key, such as {id}"))
        }
        ([name], false) => Err(place.problem("query", "it does not use :ids", format!("Add WHERE {name} IN (:ids)"))),
        (names @ [_, _, ..], false) => {
            Err(place.problem("query", "it does not use :ids", format!("Add WHERE ({}) IN (:ids)", names.join(", "))))
        }
        _ => Ok(Fetch::Query(query)),
    }
}

fn changes(sql: &str, source: &SourceSettings, place: &Place) -> Result<Query, Problem> {
    let query = query(sql, "changes", &[Parameter::Since], source, place)?;
    place.require(
        query.uses(Parameter::Since),
        "changes",
        "it does not use :since",
        "Add WHERE updated_at >= :since",
    )?;
    Ok(query)
}

fn lock(text: &str, key: &Template, place: &Place) -> Result<Template, Problem> {
    let remedy = "Write it like \"lock:{key}\", or with all of the key's placeholders";
    let lock = Template::parse(text).map_err(|cause| place.problem("lock", cause, remedy))?;
    let known = lock.names().iter().all(|name| name == "key" || key.names().contains(name));
    let distinct = lock.names().iter().any(|name| name == "key") || lock.names().len() == key.names().len();
    place.require(
        known && distinct && text != "{key}" && lock != *key,
        "lock",
        "each key needs a lock of its own",
        remedy,
    )?;
    Ok(lock)
}

fn timing(table: &CacheTable, place: &Place) -> Result<Timing, Problem> {
    let jitter = table.jitter.unwrap_or(0.1);
    place.require((0.0..=1.0).contains(&jitter), "jitter", "this is not a share of ttl", "Write 0.1 for 10%")?;
    Ok(Timing {
        ttl: place.duration("ttl", &Some(table.ttl.clone()), SECOND)?.unwrap_or_default(),
        null_ttl: place.duration("null_ttl", &table.null_ttl, SECOND)?.unwrap_or(MINUTE),
        jitter,
        max_stale: place.duration("max_stale", &table.max_stale, 0)?.unwrap_or(HOUR),
        settle: place.duration("settle", &table.settle, 100)?.unwrap_or(3 * SECOND),
        full_read: place.duration("full_read", &table.full_read, SECOND)?.unwrap_or(HOUR),
    })
}

fn style(
    table: &CacheTable,
    fetch: &Fetch,
    timing: &Timing,
    source: &SourceSettings,
    place: &Place,
) -> Result<Style, Problem> {
    let is_http = matches!(fetch, Fetch::Path(_));
    let format = table.format.unwrap_or(if is_http { Format::Raw } else { Format::Json });
    let remedy = "Add a query, or remove format";
    place.require(
        !is_http || format == Format::Raw,
        "format",
        "without a query, the value is an HTTP body as it is",
        remedy,
    )?;

    let is_spring = table.preset == Some(Preset::SpringJson);
    let spring = match &table.class {
        Some(class) if is_spring => Some(Spring { class: class.clone(), classes: table.classes.clone() }),
        None if is_spring && format != Format::Raw => {
            return Err(place.problem(
                "preset",
                "spring-json needs the row's Java class",
                "Add class = \"com.shop.Product\"",
            ));
        }
        None if table.classes.is_empty() => None,
        _ => return Err(place.problem("class", "only spring-json writes classes", "Add preset = \"spring-json\"")),
    };
    let envelope = envelope(table, timing, place)?;
    let wrappable = matches!(format, Format::Json | Format::JsonArray | Format::Raw) && spring.is_none();
    let cause = "only plain JSON can be wrapped";
    place.require(
        envelope.is_none() || wrappable,
        "logical_expiry",
        cause,
        "Use format json, json-array or raw, with no class",
    )?;

    let zone = place.zone("timezone", &table.timezone)?.or_else(|| source.zone.clone()).unwrap_or(TimeZone::UTC);
    Ok(Style {
        format,
        marker: marker(table, place)?,
        naming: table.naming.unwrap_or(if is_spring { Naming::Camel } else { Naming::AsIs }),
        spring,
        envelope,
        omit: table.omit.clone(),
        types: table.types.clone(),
        omit_nulls: table.omit_nulls,
        timestamps: timestamps(table.timestamps.as_deref(), &zone, place)?,
        zone,
        source_zone: source.zone.clone(),
        decimals: table.decimals.unwrap_or_default(),
    })
}

fn marker(table: &CacheTable, place: &Place) -> Result<Option<Vec<u8>>, Problem> {
    let remedy =
        "Set null_marker to what the application stores for a missing row, such as \"\", or to false to delete the key";
    match (&table.null_marker, table.preset) {
        (Some(Marker::Text(text)), _) if text == "false" => Err(place.problem(
            "null_marker",
            "in quotes, this would store the word",
            "Write false without quotes, or { hex = \"66616c7365\" } for the word",
        )),
        (Some(Marker::Text(text)), _) => Ok(Some(text.clone().into_bytes())),
        (Some(Marker::Bytes { hex }), _) => hex::decode(hex)
            .map(Some)
            .map_err(|error| place.problem("null_marker", error, "Give two hex digits for each byte")),
        (Some(Marker::Off(false)), _) => Ok(None),
        (Some(Marker::Off(true)), _) => {
            Err(place.problem("null_marker", "true does not say which bytes to write", remedy))
        }
        (None, Some(Preset::SpringJson)) => Ok(Some(SPRING_NULL.to_vec())),
        (None, Some(Preset::GoZero)) => Ok(Some(b"*".to_vec())),
        (None, None) => Err(place.problem("", "null_marker is missing", remedy)),
    }
}

fn timestamps(text: Option<&str>, zone: &TimeZone, place: &Place) -> Result<Timestamps, Problem> {
    match text {
        None | Some("rfc3339") => Ok(Timestamps::Rfc3339),
        Some("epoch-ms") => Ok(Timestamps::EpochMillis),
        Some(pattern) => {
            let sample = Timestamp::UNIX_EPOCH.to_zoned_datetime(zone.clone());
            let valid = pattern.contains('%') && strtime::format(pattern, &sample).is_ok();
            let remedy = "Use \"rfc3339\", \"epoch-ms\", or a pattern such as \"%Y-%m-%d %H:%M:%S\" (Java's yyyy-MM-dd HH:mm:ss)";
            place.require(valid, "timestamps", format!("{pattern:?} is not a strftime pattern"), remedy)?;
            Ok(Timestamps::Pattern(pattern.to_owned()))
        }
    }
}

fn envelope(table: &CacheTable, timing: &Timing, place: &Place) -> Result<Option<Envelope>, Problem> {
    let names = match &table.logical_expiry {
        None | Some(LogicalExpiry::On(false)) => return Ok(None),
        Some(LogicalExpiry::On(true)) => &EnvelopeTable::default(),
        Some(LogicalExpiry::Table(names)) => names,
    };
    let grace = match &names.physical_ttl {
        None | Some(TextOrOff::Off(true)) => Some(timing.ttl),
        Some(TextOrOff::Off(false)) => None,
        Some(TextOrOff::Text(text)) => place
            .duration("logical_expiry", &Some(text.clone()), timing.ttl + SECOND)?
            .map(|physical| physical - timing.ttl),
    };
    let (data, expire) = (names.data.as_deref().unwrap_or("data"), names.expire.as_deref().unwrap_or("expireTime"));
    place.require(
        data != expire,
        "logical_expiry",
        "data and expire name the same field",
        "Give them different names",
    )?;
    Ok(Some(Envelope::new(data, expire, grace)))
}
