//! One connection to a source of any kind, and what can be asked on it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::{
    Cell, Fault, IdColumn, Lag, Query, Request, RowSink, Shape, Source, SourceError, find_column, http, mysql,
    postgres, sqlite,
};
use crate::config::Cache;
use crate::time::{self, Millis, SECOND};

/// How much longer than the server's own timeout a silent connection is waited for.
const SILENCE: Millis = 2 * SECOND;

pub(super) enum Connection {
    Postgres(postgres::Connection),
    MySql(mysql::Connection),
    Sqlite(sqlite::Connection),
    Http(Arc<http::Service>),
}

impl Connection {
    pub(super) async fn is_usable(&mut self, idle_since: Instant) -> bool {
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
    pub(super) source: Arc<Source>,
    pub(super) connection: Option<Connection>,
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
