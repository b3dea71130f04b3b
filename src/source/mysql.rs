//! MySQL and MariaDB.

use jiff::Timestamp;
use jiff::tz::{Offset, TimeZone};
use sqlx::mysql::{MySqlColumn, MySqlConnectOptions, MySqlConnection};
use sqlx::{AssertSqlSafe, Column as _, ConnectOptions, Executor, Row, SqlSafeStr, Statement};

use super::mysql_cell::Decoder;
use super::rows::{MALFORMED, deliver};
use super::{
    Cell, Column, ColumnKind, Fault, Lag, Parameter, Query, Request, RowSink, Shape, SourceError, local_text,
    write_list,
};
use crate::key::parts;
use crate::time::{Millis, NEVER, SECOND};

const INSTANT_PLACE: &str = "CAST(? AS DATETIME(3))";

pub fn options(url: &str) -> Result<MySqlConnectOptions, sqlx::Error> {
    // The operator's SQL must mean what it means to the application, so sqlx may not change the SQL mode.
    let options = url.parse::<MySqlConnectOptions>()?.pipes_as_concat(false).no_engine_substitution(false);
    Ok(options.statement_cache_capacity(16).disable_statement_logging())
}

pub struct Connection {
    pub raw: MySqlConnection,
    is_mariadb: bool,
    zone: TimeZone,
    /// The session's timeout and offset.
    applied: Option<(Millis, Offset)>,
}

impl Connection {
    pub async fn open(options: &MySqlConnectOptions, zone: TimeZone) -> Result<Self, SourceError> {
        let mut raw = options.connect().await?;
        raw.execute("SET SESSION TRANSACTION READ ONLY").await?;
        let version: String = raw.fetch_one("SELECT VERSION()").await?.try_get_unchecked(0)?;
        Ok(Self { raw, is_mariadb: version.contains("MariaDB"), zone, applied: None })
    }

    /// Servers often lack the tables for named zones, so the session gets the zone's current offset.
    async fn apply(&mut self, timeout: Millis) -> Result<Offset, SourceError> {
        let offset = self.zone.to_offset(Timestamp::now());
        if self.applied != Some((timeout, offset)) {
            let limit = if self.is_mariadb {
                format!("max_statement_time = {}", timeout as f64 / 1000.0)
            } else {
                format!("max_execution_time = {timeout}")
            };
            let (sign, minutes) = (if offset.seconds() < 0 { '-' } else { '+' }, offset.seconds().abs() / 60);
            // With autocommit off, a connection would keep reading its first snapshot.
            let sql = format!(
                "SET autocommit = 1, sql_select_limit = DEFAULT, {limit}, lock_wait_timeout = {}, time_zone = '{sign}{:02}:{:02}'",
                (timeout + SECOND - 1) / SECOND,
                minutes / 60,
                minutes % 60
            );
            self.raw.execute(AssertSqlSafe(sql)).await?;
            self.applied = Some((timeout, offset));
        }
        Ok(offset)
    }

    pub async fn describe(&mut self, query: &Query, parts: usize, timeout: Millis) -> Result<Shape, SourceError> {
        self.apply(timeout).await?;
        sqlx::Connection::clear_cached_statements(&mut self.raw).await?;
        let sql = render(query, 1, &vec!["?"; parts]);
        let statement = self.raw.prepare(AssertSqlSafe(sql).into_sql_str()).await?;
        let mut described: Vec<Column> =
            statement.columns().iter().map(|column| describe_column(column, &Shape::default()).0).collect();
        for (column, raw) in described.iter_mut().zip(statement.columns()) {
            if self.is_mariadb && column.kind == ColumnKind::Text && self.is_checked_as_json(raw).await? {
                column.kind = ColumnKind::Json;
            }
        }
        Ok(Shape { columns: described, ids: Vec::new() })
    }

    /// MariaDB's JSON is LONGTEXT with a check constraint. SHOW CREATE TABLE needs only the SELECT privilege, unlike
    /// the constraint's row in information_schema.
    async fn is_checked_as_json(&mut self, column: &MySqlColumn) -> Result<bool, SourceError> {
        let origin = column.origin();
        let Some(origin) = origin.table_column().filter(|_| sqlx::TypeInfo::name(column.type_info()).contains("BLOB"))
        else {
            return Ok(false);
        };
        let table: Vec<String> =
            origin.table.splitn(2, '.').map(|name| format!("`{}`", name.replace('`', "``"))).collect();
        match self
            .raw
            .fetch_one(AssertSqlSafe(format!("SHOW CREATE TABLE {}", table.join("."))))
            .await
            .map_err(SourceError::from)
        {
            Ok(row) => Ok(row.try_get_unchecked::<&str, _>(1)?.contains(&format!("json_valid(`{}`)", origin.name))),
            // A derived table, or a user who may see only some columns.
            Err(error) if matches!(error.fault, Fault::Invalid | Fault::Denied) => Ok(false),
            Err(error) => Err(error),
        }
    }

    pub async fn read(&mut self, request: &Request<'_>, sink: &mut dyn RowSink) -> Result<(), SourceError> {
        let offset = self.apply(request.timeout).await?;
        // Compared with text, a DECIMAL would be rounded to a double.
        let place = |kind| if kind == ColumnKind::Decimal { "CAST(? AS DECIMAL(65))" } else { "?" };
        let places: Vec<&str> = request.shape.ids.iter().map(|column| place(column.kind)).collect();
        let mut query = sqlx::query(AssertSqlSafe(render(request.query, request.ids.len(), &places)));
        for parameter in request.query.parameters() {
            if parameter != Parameter::Ids {
                query = query.bind(local_text(request.instant, &self.zone));
                continue;
            }
            for (part, column) in request.ids.iter().flat_map(|id| parts(id).zip(&request.shape.ids)) {
                query = match (column.kind, part.parse::<i64>()) {
                    (ColumnKind::Integer, Ok(number)) => query.bind(number),
                    (ColumnKind::Integer, Err(_)) => query.bind(part.parse::<u64>().ok()),
                    _ => query.bind(part),
                };
            }
        }

        deliver(
            self.raw.fetch_many(query),
            |row| row.columns().iter().map(|column| describe_column(column, request.shape)).collect(),
            |row, index, decoder| {
                let Ok(value) = row.try_get_raw(index) else { return MALFORMED };
                // Not through Option, which would take a zero date for NULL.
                let bytes = <&[u8] as sqlx::Decode<sqlx::MySql>>::decode(value);
                bytes.map_or(Cell::Null, |bytes| decoder.decode(bytes, offset))
            },
            sink,
        )
        .await
    }

    pub async fn lag(&mut self) -> Result<Lag, SourceError> {
        let mut status = self.raw.fetch_all("SHOW REPLICA STATUS").await.map_err(SourceError::from);
        if status.as_ref().is_err_and(|error| error.fault == Fault::Invalid) {
            status = self.raw.fetch_all("SHOW SLAVE STATUS").await.map_err(SourceError::from);
        }
        match status {
            Ok(channels) => {
                let behind = |row: &sqlx::mysql::MySqlRow| {
                    let seconds = ["Seconds_Behind_Source", "Seconds_Behind_Master"]
                        .iter()
                        .find_map(|name| row.try_get_unchecked::<&str, _>(*name).ok());
                    // NULL: replication has stopped.
                    seconds.and_then(|seconds| seconds.parse::<Millis>().ok()).map_or(NEVER, |seconds| seconds * SECOND)
                };
                Ok(channels.iter().map(behind).max().map_or(Lag::Primary, Lag::Behind))
            }
            Err(error) if error.fault == Fault::Denied => {
                let row = self.raw.fetch_one("SELECT @@global.read_only").await?;
                let grant = if self.is_mariadb { "SLAVE MONITOR" } else { "REPLICATION CLIENT" };
                let remedy = format!("GRANT {grant} ON *.* to keepwarm's user, or set lag_query");
                Ok(if matches!(row.try_get_unchecked(0)?, "0" | "OFF") { Lag::Primary } else { Lag::Unknown(remedy) })
            }
            Err(error) => Err(error),
        }
    }
}

fn render(query: &Query, ids: usize, places: &[&str]) -> String {
    query.render(|sql, parameter| match parameter {
        Parameter::Ids => {
            sql.push_str("IN (");
            write_list(sql, ids, places.len(), |part| places[part]);
            sql.push(')');
        }
        _ => sql.push_str(INSTANT_PLACE),
    })
}

/// Only `described` knows which text columns are JSON.
fn describe_column(column: &MySqlColumn, described: &Shape) -> (Column, Decoder) {
    let is_json = described.columns.iter().any(|known| known.name == column.name() && known.kind == ColumnKind::Json);
    let decoder = if is_json { Decoder::Json } else { Decoder::of(column.type_info()) };
    (Column { name: column.name().to_owned(), kind: decoder.kind(), scale: None }, decoder)
}
