//! A TOML file's text, and places in it that a problem can point to.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jiff::tz::TimeZone;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use toml::de::{DeTable, DeValue};

use crate::problem::Problem;
use crate::time::{self, Millis};

const MAX_BYTES: u64 = 16 << 20;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Document {
    pub path: PathBuf,
    pub text: String,
}

impl Document {
    pub fn read(path: &Path) -> Result<Arc<Self>, Problem> {
        let unreadable = |error| Problem::unreadable(path, &error);
        if path.metadata().map_err(unreadable)?.len() > MAX_BYTES {
            return Err(Problem::new(
                path,
                None,
                "is larger than the limit of 16 MiB",
                "Move long lists to a whitelist",
            ));
        }
        let bytes = std::fs::read(path).map_err(unreadable)?;
        let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
        if malformed {
            let line = text.lines().position(|line| line.contains(char::REPLACEMENT_CHARACTER));
            return Err(Problem::new(path, line.map(|index| index + 1), "is not UTF-8 text", "Save the file as UTF-8"));
        }
        Ok(Arc::new(Self { path: path.to_owned(), text: text.into_owned() }))
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, Problem> {
        toml::from_str(&self.text).map_err(|error| {
            let line = error.span().map(|span| self.line_at(span.start));
            let text = line.and_then(|line| self.text.lines().nth(line - 1)).unwrap_or_default();
            let (name, value) = text.split_once('=').map_or(("", ""), |(name, value)| (name.trim(), value.trim()));
            // The parser's message can quote the value.
            if ["password", "token"].contains(&name) && error.message().starts_with("invalid type") {
                return Problem::new(&self.path, line, format!("{name} must be text"), "Put it in quotes");
            } else if value == "null" {
                return Problem::new(
                    &self.path,
                    line,
                    "TOML has no null",
                    "Write \"null\" for that word, or leave the setting out",
                );
            }
            let remedy = match error.message() {
                cause if cause.starts_with("unknown") && ["host", "port", "db", "database", "user"].contains(&name) => {
                    "Put it in the url, as in \"redis://host:6379/2\" or \"mysql://user:password@host:3306/database\""
                }
                cause if cause.starts_with("unknown") => "Correct the spelling, or remove it",
                cause if cause.starts_with("missing field") => "Add that setting to this table",
                cause if cause.contains("expected a string") && name == "listen" => "Write it as \"127.0.0.1:9410\"",
                cause if cause.contains("expected a string") => {
                    "Put the value in quotes; a duration needs a unit: \"10m\""
                }
                cause if cause.starts_with("invalid type") => "Give a value of the expected type",
                _ if text.contains(['“', '”', '‘', '’']) => "Replace the curly quotes with straight ones",
                _ if text.contains('\\') => "Put text that has backslashes in single quotes",
                _ => "Correct this line; the file must be valid TOML, with text in quotes",
            };
            Problem::new(&self.path, line, error.message(), remedy)
        })
    }

    fn line_at(&self, offset: usize) -> usize {
        self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1
    }
}

/// A table in a document, such as `[cache.product]`.
#[derive(Debug, Clone)]
pub struct Place {
    document: Arc<Document>,
    table: Vec<String>,
}

impl Place {
    pub fn new(document: &Arc<Document>, table: &[&str]) -> Self {
        Self { document: document.clone(), table: table.iter().map(|&name| name.to_owned()).collect() }
    }

    pub fn file(&self) -> &Path {
        &self.document.path
    }

    /// The line of `setting`, or of the table where the setting is not written.
    pub fn line(&self, setting: &str) -> Option<usize> {
        let root = DeValue::Table(DeTable::parse(&self.document.text).ok()?.into_inner());
        let (mut value, mut offset) = (&root, None);
        for name in self.table.iter().map(String::as_str).chain([setting]) {
            let Some((key, child)) = value.as_table().and_then(|table| table.get_key_value(name)) else { break };
            (value, offset) = (child.get_ref(), Some(key.span().start));
        }
        offset.map(|offset| self.document.line_at(offset))
    }

    pub fn problem(&self, setting: &str, cause: impl Display, remedy: impl Display) -> Problem {
        let path: Vec<&str> =
            self.table.iter().map(String::as_str).chain([setting]).filter(|s| !s.is_empty()).collect();
        Problem::new(self.file(), self.line(setting), format!("{}: {cause}", path.join(".")), remedy)
    }

    /// Fails unless `holds`.
    pub fn require(
        &self,
        holds: bool,
        setting: &str,
        cause: impl Display,
        remedy: impl Display,
    ) -> Result<(), Problem> {
        if holds { Ok(()) } else { Err(self.problem(setting, cause, remedy)) }
    }

    /// Names appear in commands, logs and metric labels.
    pub fn check_name(&self) -> Result<(), Problem> {
        let name = self.table.last().map_or("", String::as_str);
        let plain = name.chars().all(|c| c.is_alphanumeric() || "-_".contains(c));
        let usable = plain && (1..=100).contains(&name.len()) && !name.starts_with('-');
        self.require(usable, "", "this is not a usable name", "Use up to 100 letters, digits, - and _")
    }

    /// Relative paths start at the file that holds them.
    pub fn path(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.file().parent().unwrap_or(Path::new("")).join(relative).components().collect()
    }

    pub fn duration(&self, setting: &str, text: &Option<String>, least: Millis) -> Result<Option<Millis>, Problem> {
        let Some(text) = text else { return Ok(None) };
        let length = time::parse(text).map_err(|cause| {
            self.problem(setting, cause, "Write a number and a unit, such as \"30s\", \"10m\" or \"2h\"")
        })?;
        let remedy = format!("Use at least {}", time::human(least));
        self.require(length >= least, setting, format!("{text:?} is too short"), remedy)?;
        Ok(Some(length))
    }

    pub fn zone(&self, setting: &str, name: &Option<String>) -> Result<Option<TimeZone>, Problem> {
        let unknown = |name| {
            self.problem(setting, format!("{name:?} is not a time zone"), "Use an IANA name, such as \"Asia/Shanghai\"")
        };
        name.as_ref().map(|name| TimeZone::get(name).map_err(|_| unknown(name))).transpose()
    }
}
