//! `keepwarm.toml` and the environment, checked and with defaults filled in.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jiff::tz::TimeZone;
use regex::Regex;

use super::document::{Document, Place};
use super::settings_file::{HttpTable, LogFormat, MissingResponse, RedisTable, SettingsFile, SourceTable, StatsTable};
use crate::key::Template;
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

/// A value given in place or in a file. The file is read only on connecting, so a shell that may not read the
/// service's credentials can still find the daemon.
#[derive(Clone, PartialEq, Eq)]
pub enum Secret {
    Inline(String),
    File(PathBuf),
}

impl Secret {
    fn either(
        place: &Place,
        name: &str,
        inline: Option<String>,
        file: Option<PathBuf>,
    ) -> Result<Option<Self>, Problem> {
        match (inline, file) {
            (Some(_), Some(_)) => Err(place.problem(name, format!("{name}_file is also set"), "Keep one of the two")),
            (inline, file) => Ok(inline.map(Self::Inline).or(file.map(|file| Self::File(place.path(file))))),
        }
    }

    /// The URL of a server. A `#`, `/` or `?` in its password would end the host early, and send the rest elsewhere.
    pub fn reveal_url(&self, place: &Place) -> Result<String, Problem> {
        let url = self.reveal()?;
        let (authority, rest) =
            url.split_once("://").and_then(|(_, rest)| rest.split_once(['#', '/', '?'])).unwrap_or_default();
        let is_cut = authority.contains(':')
            && !url.starts_with("http")
            && rest.split('=').next().is_some_and(|start| start.contains('@'));
        let remedy = "Percent-encode it: %23 for #, %2F for /, %3F for ? and %40 for @";
        place.require(!is_cut, "url", "the password has a character that is special in a URL", remedy).map(|()| url)
    }

    pub fn reveal(&self) -> Result<String, Problem> {
        match self {
            Self::Inline(text) => Ok(text.trim().to_owned()),
            Self::File(path) => Ok(Document::read(path)?.text.trim().to_owned()),
        }
    }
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
    Query { source: String, sql: String },
    Monitor { burst: Millis },
    HotKeys { burst: Millis },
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
            let known = table.source.as_ref().is_none_or(|source| sources.contains_key(source));
            place.require(known, "source", "there is no such source", "Name one of this file's [source] tables")?;
            stats.insert(name, stats_input(table, &place)?);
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

    /// The first setting that differs and that a running daemon cannot change.
    pub fn fixed_difference(&self, other: &Self) -> Option<&'static str> {
        let table = |settings: &Self| settings.document.text.parse::<toml::Table>().unwrap_or_default();
        let (old, new) = (table(self), table(other));
        ["name", "state_dir", "log_format", "redis", "http"]
            .into_iter()
            .find(|&setting| old.get(setting) != new.get(setting))
    }
}

/// Applies `KEEPWARM_SOURCE__SHOP__URL` style variables.
fn with_overrides(
    document: &Document,
    variables: impl Iterator<Item = (String, String)>,
) -> Result<SettingsFile, Problem> {
    // The config crate loses line numbers and rounds floats, so the file is first checked on its own.
    let file: SettingsFile = document.parse()?;
    let names: Vec<&String> = file.source.keys().chain(file.stats.keys()).collect();
    let mut layers =
        config::Config::builder().add_source(config::File::from_str(&document.text, config::FileFormat::Toml));
    let mut used = Vec::new();
    let refuse = |error: config::ConfigError, used: &[String]| {
        let cause = format!("{error}, after applying {}", used.join(", "));
        Problem::new(&document.path, None, cause, "Correct or unset that environment variable")
    };
    for (variable, value) in variables {
        let Some(setting) = variable.strip_prefix("KEEPWARM_").map(str::to_lowercase) else { continue };
        // Other KEEPWARM_ variables are not settings: the CLI reads some, and Kubernetes adds its own.
        if setting.contains("__") || ["name", "schedules", "state_dir", "log_format"].contains(&setting.as_str()) {
            let as_written = |part| {
                names
                    .iter()
                    .find(|name| name.to_lowercase().replace('-', "_") == part)
                    .map_or(part, |name| name.as_str())
            };
            let path: Vec<&str> = setting.split("__").map(as_written).collect();
            used.push(variable);
            layers = layers.set_override(path.join("."), value).map_err(|error| refuse(error, &used))?;
        }
    }
    layers.build().and_then(config::Config::try_deserialize).map_err(|error| refuse(error, &used))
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

fn stats_input(table: StatsTable, place: &Place) -> Result<Stats, Problem> {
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

    let inputs = [
        table.file.map(|file| StatsInput::File { path: place.path(file), pattern, key }),
        table.http.then_some(StatsInput::Http),
        table.sorted_set.map(StatsInput::SortedSet),
        table.query.zip(table.source).map(|(sql, source)| StatsInput::Query { source, sql }),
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

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(variables: &[(&str, &str)]) -> Result<Settings, Problem> {
        let text = "[redis]\nurl = 'redis://a'\n[source.Main-DB]\nrate = 5\nurl = 'sqlite:a'\n".into();
        let variables = variables.iter().map(|&(name, value)| (name.into(), value.into()));
        Settings::parse(Arc::new(Document { path: "/etc/k/keepwarm.toml".into(), text }), variables)
    }

    #[test]
    fn variables_override_the_file() {
        let settings = parse(&[("KEEPWARM_SOURCE__MAIN_DB__RATE", "70"), ("KEEPWARM_PORT", "tcp://x")]).unwrap();
        assert_eq!(settings.sources["Main-DB"].rate, Some(70));
        assert_eq!(settings.state_dir, Path::new("/etc/k/state"));
    }

    #[test]
    fn a_bad_variable_is_named() {
        for (name, value) in [("KEEPWARM_SOURCE__MAIN_DB__RATE", "1.5"), ("KEEPWARM_REDIS__ULR", "redis://:s3cret@x")] {
            let message = parse(&[(name, value)]).err().unwrap().to_string();
            assert!(message.contains(name) && !message.contains("s3cret"), "{message}");
        }
    }
}
