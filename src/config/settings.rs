//! `keepwarm.toml` and the environment, checked and with defaults filled in.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jiff::tz::TimeZone;

use super::document::{Document, Place};
use super::environment::with_overrides;
use super::secret::Secret;
use super::settings_file::{HttpTable, LogFormat, MissingResponse, RedisTable, SourceTable};
use super::stats::{Stats, stats_input};
use crate::problem::Problem;
use crate::time::{MINUTE, Millis, SECOND};

const STATE_DIR: &str = "state";

pub struct Settings {
    pub document: Arc<Document>,
    pub name: String,
    pub schedules: PathBuf,
    pub state_dir: PathBuf,
    pub log_format: LogFormat,
    pub redis: RedisTarget,
    pub sources: BTreeMap<String, Arc<SourceSettings>>,
    pub http: Option<Http>,
    pub stats: BTreeMap<String, Stats>,
}

#[derive(Clone)]
pub struct RedisTarget {
    pub place: Place,
    /// The server, some nodes of the cluster, or the sentinels.
    pub urls: Vec<Secret>,
    pub cluster: bool,
    /// The master's name and database number.
    pub sentinel: Option<(String, u16)>,
    pub username: Option<String>,
    pub password: Option<Secret>,
    pub ca_file: Option<PathBuf>,
}

pub struct SourceSettings {
    pub name: String,
    pub place: Place,
    pub url: Secret,
    pub rate: Option<u32>,
    pub workers: u32,
    pub batch: Option<u32>,
    pub timeout: Millis,
    pub list_timeout: Millis,
    pub zone: Option<TimeZone>,
    pub lag_query: Option<String>,
    pub headers: Vec<(String, Secret)>,
    pub missing: Option<MissingResponse>,
}

#[derive(Clone)]
pub struct Http {
    pub place: Place,
    pub listen: SocketAddr,
    pub token: Option<Secret>,
}

impl Settings {
    pub fn load(path: &Path) -> Result<Self, Problem> {
        let path = std::path::absolute(path).map_err(|error| Problem::unreadable(path, &error))?;
        let variables =
            std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        Self::parse(Document::read(&path)?, variables)
    }

    pub fn parse(document: Arc<Document>, variables: impl Iterator<Item = (String, String)>) -> Result<Self, Problem> {
        let file = with_overrides(&document, variables)?;
        let top = Place::new(&document, &[]);
        let mut sources = BTreeMap::new();
        for (name, table) in file.source {
            let place = Place::new(&document, &["source", &name]);
            sources.insert(name.clone(), Arc::new(source(name, table, place)?));
        }
        let mut stats = BTreeMap::new();
        for (name, table) in file.stats {
            let place = Place::new(&document, &["stats", &name]);
            place.require(!table.http || file.http.is_some(), "http", "nothing listens", "Add an [http] table")?;
            stats.insert(name, stats_input(table, &sources, &place)?);
        }
        Ok(Self {
            name: file.name.unwrap_or_else(|| "default".into()),
            schedules: top.path(file.schedules.unwrap_or_else(|| "schedules".into())),
            state_dir: top.path(file.state_dir.unwrap_or_else(|| STATE_DIR.into())),
            log_format: file.log_format,
            redis: redis(file.redis, Place::new(&document, &["redis"]))?,
            sources,
            http: file.http.map(|table| http(table, Place::new(&document, &["http"]))).transpose()?,
            stats,
            document,
        })
    }

    /// The state folder that a file names, as far as that can be read from one that is not valid. Empty if there is no
    /// such file.
    pub fn state_dir_in(path: &Path) -> PathBuf {
        let Ok(document) = Document::read(path) else { return PathBuf::new() };
        let on_line = |line: &str| Some(line.parse::<toml::Table>().ok()?.get("state_dir")?.as_str()?.to_owned());
        let named = std::env::var("KEEPWARM_STATE_DIR").ok().or_else(|| document.text.lines().find_map(on_line));
        Place::new(&document, &[]).path(named.as_deref().unwrap_or(STATE_DIR))
    }

    /// The secrets that are read only at the start, by their table, as they are now.
    pub fn fixed_secrets(&self) -> Vec<(&'static str, Option<String>)> {
        let of_redis = self.redis.urls.iter().chain(&self.redis.password).map(|secret| ("redis", secret));
        let of_http = self.http.iter().flat_map(|http| &http.token).map(|secret| ("http", secret));
        of_redis.chain(of_http).map(|(table, secret)| (table, secret.reveal().ok())).collect()
    }

    /// The first setting that differs and that a running daemon cannot change.
    pub fn fixed_difference(&self, other: &Self) -> Option<&'static str> {
        let table = |settings: &Self| settings.document.text.parse::<toml::Table>().unwrap_or_default();
        let (old, new) = (table(self), table(other));
        ["name", "state_dir", "log_format", "redis", "http"]
            .into_iter()
            .find(|&setting| old.get(setting) != new.get(setting))
    }
}

fn redis(table: RedisTable, place: Place) -> Result<RedisTarget, Problem> {
    let inline = |urls: Vec<String>| urls.into_iter().map(Secret::Inline).collect();
    let (urls, cluster, sentinel): (Vec<Secret>, _, _) =
        match (Secret::either(&place, "url", table.url, table.url_file)?, table.cluster, table.sentinel) {
            (Some(url), None, None) => (vec![url], false, None),
            (None, Some(nodes), None) => (inline(nodes), true, None),
            (None, None, Some(sentinel)) => {
                (inline(sentinel.urls), false, Some((sentinel.master, sentinel.db.unwrap_or(0))))
            }
            _ => (Vec::new(), false, None),
        };
    let remedy = "Write url = \"redis://127.0.0.1:6379\" under [redis]";
    place.require(!urls.is_empty(), "", "exactly one of url, url_file, cluster and sentinel is needed", remedy)?;
    Ok(RedisTarget {
        urls,
        cluster,
        sentinel,
        username: table.username,
        password: Secret::either(&place, "password", table.password, table.password_file)?,
        ca_file: table.ca_file.map(|file| place.path(file)),
        place,
    })
}

fn source(name: String, table: SourceTable, place: Place) -> Result<SourceSettings, Problem> {
    place.check_name()?;
    let url = Secret::either(&place, "url", table.url, table.url_file)?
        .ok_or_else(|| place.problem("", "url is missing", "Add url or url_file"))?;
    let workers = table.workers.unwrap_or(4);
    place.require((1..=256).contains(&workers), "workers", "out of range", "Use 1 to 256")?;
    place.require(
        table.rate != Some(0),
        "rate",
        "nothing could be read",
        "Use 1 or more; `keepwarm pause` stops reads",
    )?;
    let headers = table.headers.into_iter().map(|(name, value)| (name, Secret::Inline(value)));
    let header_files = table.header_files.into_iter().map(|(name, file)| (name, Secret::File(place.path(file))));
    Ok(SourceSettings {
        name,
        url,
        rate: table.rate,
        workers,
        batch: table.batch,
        timeout: place.duration("timeout", &table.timeout, 100)?.unwrap_or(5 * SECOND),
        list_timeout: place.duration("list_timeout", &table.list_timeout, 100)?.unwrap_or(MINUTE),
        zone: place.zone("timezone", &table.timezone)?,
        lag_query: table.lag_query,
        headers: headers.chain(header_files).collect(),
        missing: table.missing,
        place,
    })
}

fn http(table: HttpTable, place: Place) -> Result<Http, Problem> {
    let listen: SocketAddr = table.listen.replace("localhost:", "127.0.0.1:").parse().map_err(|_| {
        place.problem(
            "listen",
            format!("{:?} is not an address and port", table.listen),
            "Write it as \"127.0.0.1:9410\"",
        )
    })?;
    let token = Secret::either(&place, "token", table.token, table.token_file)?;
    let cause = "other machines could read cached values, and no token is set";
    place.require(
        listen.ip().is_loopback() || token.is_some(),
        "listen",
        cause,
        "Add token_file, or listen on 127.0.0.1",
    )?;
    Ok(Http { place, listen, token })
}
