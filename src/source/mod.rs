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
mod sqlite;

use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use jiff::tz::TimeZone;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::config::{Cache, Fetch, SourceSettings};
use crate::key::{Id, IdKind};
use crate::problem::Problem;
use crate::time::{self, Millis, SECOND};
pub use cell::Cell;
pub use error::{Fault, SourceError};
pub use query::{Parameter, Query};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// How much longer than the server's own timeout a silent connection is waited for.
const SILENCE: Millis = 2 * SECOND;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum ColumnKind {
    Integer,
    Decimal,
    Uuid,
    Text,
    Bytes,
    Json,
    Boolean,
    /// A date and time in no zone.
    Local,
    /// SQLite: an expression, whose type is known only row by row.
    Untyped,
    Other,
    Unsupported,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Column {
    pub name: String,
    pub kind: ColumnKind,
    /// SQLite: the declared digits after a decimal's point, which it does not store.
    pub scale: Option<u8>,
}

/// What the source says about a query without running it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape {
    pub columns: Vec<Column>,
    /// One for each placeholder of the key.
    pub ids: Vec<IdColumn>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct IdColumn {
    pub kind: ColumnKind,
    /// PostgreSQL: the type that ids are cast to.
    pub sql_type: String,
}

impl Shape {
    pub fn id_kinds(&self) -> Vec<IdKind> {
        let kind = |column: &IdColumn| match column.kind {
            ColumnKind::Integer | ColumnKind::Decimal => IdKind::Integer,
            ColumnKind::Uuid => IdKind::Uuid,
            _ if column.sql_type == http::ID_TYPE => IdKind::UrlText,
            _ => IdKind::Text,
        };
        self.ids.iter().map(kind).collect()
    }
}

/// Databases fold the case of unquoted names, each its own way.
pub fn find_column(columns: &[Column], name: &str) -> Option<usize> {
    let exact = columns.iter().position(|column| column.name == name);
    exact.or_else(|| columns.iter().position(|column| column.name.eq_ignore_ascii_case(name)))
}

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
    pub ids: &'a [Id],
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

enum Connection {
    Postgres(postgres::Connection),
    MySql(mysql::Connection),
    Sqlite(sqlite::Connection),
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
        let url = settings.url.reveal()?;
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

impl Connection {
    async fn is_usable(&mut self, idle_since: Instant) -> bool {
        use sqlx::Connection as _;
        let ping = match self {
            Self::Sqlite(connection) => return connection.is_current(),
            _ if idle_since.elapsed() < Duration::from_millis(500) => return true,
            Self::Postgres(connection) => tokio::time::timeout(Duration::from_secs(1), connection.raw.ping()).await,
            Self::MySql(connection) => tokio::time::timeout(Duration::from_secs(1), connection.raw.ping()).await,
            Self::Http(_) => return true,
        };
        matches!(ping, Ok(Ok(())))
    }
}

/// A connection on loan. One that failed or was interrupted is closed rather than returned.
pub struct Session {
    source: Arc<Source>,
    connection: Option<Connection>,
}

impl Session {
    async fn run<T>(
        &mut self,
        timeout: Millis,
        work: impl AsyncFnOnce(&mut Connection) -> Result<T, SourceError>,
    ) -> Result<T, SourceError> {
        let mut connection =
            self.connection.take().ok_or_else(|| SourceError::new(Fault::Unavailable, "the connection is closed"))?;
        let silent =
            || SourceError::new(Fault::Unavailable, format!("no answer within {}", time::human(timeout + SILENCE)));
        let result = tokio::time::timeout(time::duration(timeout + SILENCE), work(&mut connection))
            .await
            .map_err(|_| silent())?;
        self.connection = result.is_ok().then_some(connection);
        result
    }

    /// `names` are the key's placeholders, if the query uses `:ids`.
    pub async fn describe(&mut self, query: &Query, names: &[String]) -> Result<Shape, SourceError> {
        let timeout = self.source.settings.timeout;
        let mut shape = self
            .run(timeout, async |connection| match connection {
                Connection::Postgres(connection) => connection.describe(query, names.len(), timeout).await,
                Connection::MySql(connection) => connection.describe(query, names.len(), timeout).await,
                Connection::Sqlite(connection) => connection.describe(query, names.len()).await,
                Connection::Http(_) => Err(SourceError::invalid("an HTTP source cannot run SQL")),
            })
            .await?;
        for (index, name) in names.iter().enumerate() {
            let Some(column) = find_column(&shape.columns, name) else {
                let columns: Vec<&str> = shape.columns.iter().map(|column| column.name.as_str()).collect();
                return Err(SourceError::invalid(format!(
                    "the key's {{{name}}} is not among the result's columns ({})",
                    columns.join(", ")
                )));
            };
            if index == shape.ids.len() {
                shape.ids.push(IdColumn { kind: shape.columns[column].kind, sql_type: String::new() });
            }
        }
        Ok(shape)
    }

    pub async fn read(&mut self, request: &Request<'_>, sink: &mut dyn RowSink) -> Result<(), SourceError> {
        self.run(request.timeout, async |connection| match connection {
            Connection::Postgres(connection) => connection.read(request, sink).await,
            Connection::MySql(connection) => connection.read(request, sink).await,
            Connection::Sqlite(connection) => connection.read(request, sink).await,
            Connection::Http(_) => Err(SourceError::invalid("an HTTP source cannot run SQL")),
        })
        .await
    }

    /// Asks an HTTP source for one id, and gives the sink a row of its parts and the body.
    pub async fn get(
        &mut self,
        cache: &Cache,
        path: &str,
        id: &str,
        sink: &mut dyn RowSink,
    ) -> Result<(), SourceError> {
        self.run(self.source.settings.timeout, async |connection| match connection {
            Connection::Http(service) => service.get(path, &cache.key, id, sink).await,
            _ => Err(SourceError::invalid("the cache has no query")),
        })
        .await
    }

    pub async fn lag(&mut self) -> Result<Lag, SourceError> {
        let settings = self.source.settings.clone();
        let (sql, if_null) = match (&settings.lag_query, &mut self.connection) {
            (Some(sql), _) => (sql.as_str(), Lag::Behind(time::NEVER)),
            (None, Some(Connection::Postgres(_))) => (postgres::LAG, Lag::Primary),
            (None, _) => {
                let status = async |connection: &mut Connection| match connection {
                    Connection::MySql(connection) => connection.lag().await,
                    _ => Ok(Lag::Primary),
                };
                return self.run(settings.timeout, status).await;
            }
        };
        let mut lag = Lag::Behind(time::NEVER);
        let mut sink = |cells: &[Cell]| {
            lag = match cells.first().ok_or_else(|| SourceError::invalid("lag_query gives no column"))? {
                Cell::Null => if_null.clone(),
                cell => Lag::Behind(
                    (cell.number().ok_or_else(|| SourceError::invalid("lag_query must give a number of seconds"))?
                        * 1000.0) as Millis,
                ),
            };
            Ok(())
        };
        self.read(&Request::without_ids(&Query::plain(sql), Timestamp::now(), settings.timeout), &mut sink).await?;
        Ok(lag)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let mut idle = self.source.idle.lock();
        idle.extend(self.connection.take().map(|connection| (connection, Instant::now())));
    }
}

/// The shape of an HTTP cache: the key's parts, and the body as `value`.
pub fn http_shape(names: &[String]) -> Shape {
    http::shape(names)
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
