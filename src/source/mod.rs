//! Ids to rows, one file for each kind of source.
//!
//! Nothing here limits load: callers hold a [`crate::refresh::Budget`] permit for as long as they hold a [`Session`].

mod cell;
mod error;
mod http;
mod mysql;
mod mysql_cell;
mod postgres;
mod postgres_cell;
mod query;
mod rows;
mod session;
mod shape;
mod sqlite;

use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use jiff::tz::TimeZone;
use parking_lot::Mutex;

use crate::config::{Cache, Fetch, SourceSettings};
use crate::problem::Problem;
use crate::time::Millis;
pub use cell::Cell;
pub use error::{Fault, SourceError};
pub use http::shape as http_shape;
pub use query::{Parameter, Query};
use session::Connection;
pub use session::Session;
pub use shape::{Column, ColumnKind, IdColumn, Shape, find_column};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// Receives a result: its columns, if it has any rows, and then each row.
pub trait RowSink: Send {
    fn columns(&mut self, _columns: Vec<Column>) -> Result<(), SourceError> {
        Ok(())
    }

    fn row(&mut self, cells: &[Cell]) -> Result<(), SourceError>;
}

impl<F: FnMut(&[Cell]) -> Result<(), SourceError> + Send> RowSink for F {
    fn row(&mut self, cells: &[Cell]) -> Result<(), SourceError> {
        self(cells)
    }
}

/// One run of a query.
pub struct Request<'a> {
    pub query: &'a Query,
    pub shape: &'a Shape,
    pub ids: &'a [&'a str],
    /// The value of `:now` or `:since`.
    pub instant: Timestamp,
    pub timeout: Millis,
}

impl<'a> Request<'a> {
    pub fn without_ids(query: &'a Query, instant: Timestamp, timeout: Millis) -> Self {
        static NO_SHAPE: Shape = Shape { columns: Vec::new(), ids: Vec::new() };
        Self { query, shape: &NO_SHAPE, ids: &[], instant, timeout }
    }
}

/// How far a source is behind the commits that the application makes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Lag {
    Primary,
    Behind(Millis),
    /// It looks like a replica. The text says what to grant or set.
    Unknown(String),
}

enum Target {
    Postgres(Box<sqlx::postgres::PgConnectOptions>),
    MySql(Box<sqlx::mysql::MySqlConnectOptions>),
    Sqlite(Box<sqlx::sqlite::SqliteConnectOptions>),
    Http(Arc<http::Service>),
}

pub struct Source {
    pub settings: Arc<SourceSettings>,
    /// The URL without its credentials.
    pub address: String,
    target: Target,
    idle: Mutex<Vec<(Connection, Instant)>>,
}

impl Source {
    /// Reads the secrets and checks the URL. It does not connect.
    pub fn new(settings: &Arc<SourceSettings>) -> Result<Self, Problem> {
        let url = settings.url.reveal_url(&settings.place)?;
        let remedy = "Write it like \"mysql://user:password@host/database\", with special characters in the password percent-encoded";
        // The parsers' own messages can quote the URL.
        let malformed = |_| settings.place.problem("url", "this is not a valid URL for its kind of source", remedy);
        let address = crate::problem::redact(&url);
        let target = match url.split(':').next().unwrap_or_default() {
            "postgres" | "postgresql" => Target::Postgres(Box::new(postgres::options(&url).map_err(malformed)?)),
            "mysql" | "mariadb" => Target::MySql(Box::new(mysql::options(&url).map_err(malformed)?)),
            "sqlite" => Target::Sqlite(Box::new(sqlite::options(&url, settings).map_err(malformed)?)),
            "http" | "https" => Target::Http(Arc::new(http::Service::new(url, settings)?)),
            "jdbc" => return Err(settings.place.problem("url", "this is a JDBC URL", remedy)),
            _ => {
                return Err(settings.place.problem(
                    "url",
                    "it does not start with mysql://, postgres://, sqlite: or http(s)://",
                    remedy,
                ));
            }
        };
        Ok(Self { settings: settings.clone(), address, target, idle: Mutex::default() })
    }

    pub fn is_http(&self) -> bool {
        matches!(self.target, Target::Http(_))
    }

    pub fn zone(&self) -> TimeZone {
        self.settings.zone.clone().unwrap_or(TimeZone::UTC)
    }

    pub fn quote_name(&self, name: &str) -> String {
        let mark = if matches!(self.target, Target::MySql(_)) { "`" } else { "\"" };
        format!("{mark}{}{mark}", name.replace(mark, &mark.repeat(2)))
    }

    /// Checks, without connecting, that a cache is written for this kind of source.
    pub fn admit(&self, cache: &Cache) -> Result<(), Problem> {
        match (&self.target, &cache.fetch) {
            (Target::Http(service), Fetch::Path(path)) => {
                service.template(path, &cache.key).map(drop).map_err(|cause| {
                    cache.place.problem(
                        "path",
                        cause,
                        "Give the URL the same placeholders as the key, such as path = \"/product/{id}\"",
                    )
                })
            }
            (Target::Http(_), Fetch::Query(_)) => {
                Err(cache.place.problem("query", "the source is an HTTP service", "Use path instead"))
            }
            (_, Fetch::Path(_)) => {
                Err(cache.place.problem("", "query is missing", "Add query = \"SELECT ... WHERE id IN (:ids)\""))
            }
            _ => Ok(()),
        }
    }

    pub async fn session(self: &Arc<Self>) -> Result<Session, SourceError> {
        let connect = async {
            while let Some((mut connection, since)) = { self.idle.lock().pop() } {
                // A restart or a firewall may have closed it. Finding that out in a query would idle a worker.
                if connection.is_usable(since).await {
                    return Ok(connection);
                }
            }
            Ok(match &self.target {
                Target::Postgres(options) => {
                    Connection::Postgres(postgres::Connection::open(options, self.zone()).await?)
                }
                Target::MySql(options) => Connection::MySql(mysql::Connection::open(options, self.zone()).await?),
                Target::Sqlite(options) => Connection::Sqlite(sqlite::Connection::open(options, self.zone()).await?),
                Target::Http(service) => Connection::Http(service.clone()),
            })
        };
        let connection: Result<_, SourceError> = tokio::time::timeout(CONNECT_TIMEOUT, connect)
            .await
            .unwrap_or_else(|_| Err(SourceError::new(Fault::Lost, "no answer within 5s")));
        let connection =
            connection.map_err(|error| SourceError::new(Fault::Unavailable, format!("cannot connect: {error}")))?;
        Ok(Session { source: self.clone(), connection: Some(connection) })
    }
}

/// `IN (?, ?)` or `IN ((?, ?), (?, ?))`, with `place` giving the mark for each part of an id.
fn write_list<'a>(sql: &mut String, ids: usize, parts: usize, place: impl Fn(usize) -> &'a str) {
    let tuple = (0..parts).map(place).collect::<Vec<_>>().join(",");
    let tuple = if parts > 1 { format!("({tuple})") } else { tuple };
    sql.push_str(&vec![tuple.as_str(); ids].join(","));
}

/// `:now` for databases whose columns have no zone.
fn local_text(instant: Timestamp, zone: &TimeZone) -> String {
    let millis = Timestamp::from_millisecond(instant.as_millisecond()).unwrap_or(instant);
    zone.to_datetime(millis).to_string().replace('T', " ")
}
