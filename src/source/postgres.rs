//! PostgreSQL.
//!
//! Every query is an unnamed statement in a read-only transaction of its own, with `SET LOCAL` settings. That works
//! through PgBouncer in transaction mode, leaves nothing on connections shared with the application, and cannot be
//! outdated by an ALTER TABLE.

use jiff::tz::TimeZone;
use sqlx::postgres::{PgColumn, PgConnectOptions, PgConnection, PgValueRef};
use sqlx::{AssertSqlSafe, Column as _, ConnectOptions, Executor, Row, SqlSafeStr, Statement};

use super::postgres_cell::Decoder;
use super::rows::{MALFORMED, deliver};
use super::{Cell, Column, ColumnKind, IdColumn, Parameter, Query, Request, RowSink, Shape, SourceError};
use crate::key::parts;
use crate::time::Millis;

/// Null on a primary. An idle primary sends no commits, so a replica that is connected and has replayed all that it
/// received is not behind, however old its last commit.
pub const LAG: &str = "SELECT (CASE WHEN NOT pg_is_in_recovery() THEN NULL
    WHEN pg_last_wal_receive_lsn() <= pg_last_wal_replay_lsn() AND EXISTS (SELECT FROM pg_stat_wal_receiver) THEN 0
    ELSE coalesce(extract(epoch FROM clock_timestamp() - pg_last_xact_replay_timestamp()), 1e9) END)::float8";

pub fn options(url: &str) -> Result<PgConnectOptions, sqlx::Error> {
    let options: PgConnectOptions = url.parse()?;
    let name = options.get_application_name().unwrap_or("keepwarm").to_owned();
    Ok(options.application_name(&name).extra_float_digits(None).statement_cache_capacity(0).disable_statement_logging())
}

pub struct Connection {
    pub raw: PgConnection,
    zone: TimeZone,
}

impl Connection {
    pub async fn open(options: &PgConnectOptions, zone: TimeZone) -> Result<Self, SourceError> {
        Ok(Self { raw: options.connect().await?, zone })
    }

    async fn begin(&mut self, timeout: Millis) -> Result<(), SourceError> {
        // The zone is a name from the tz database, never free text.
        let zone = self.zone.iana_name().unwrap_or("UTC");
        let sql = format!("BEGIN READ ONLY; SET LOCAL statement_timeout = {timeout}; SET LOCAL TimeZone = '{zone}'");
        self.raw.execute(AssertSqlSafe(sql)).await?;
        Ok(())
    }

    pub async fn describe(&mut self, query: &Query, parts: usize, timeout: Millis) -> Result<Shape, SourceError> {
        let places: Vec<String> = (1..=parts).map(|number| format!("${number}")).collect();
        let sql = query.render(|sql, parameter| match parameter {
            Parameter::Ids => sql.push_str(&format!("IN (({}))", places.join(", "))),
            _ => sql.push_str(&instant_place(parts)),
        });
        self.begin(timeout).await?;
        let statement = self.raw.prepare(AssertSqlSafe(sql).into_sql_str()).await?;
        let mut ids = Vec::new();
        for parameter in statement.parameters().and_then(|types| types.left()).unwrap_or_default().iter().take(parts) {
            let name = sqlx::query_scalar("SELECT format_type($1, -1)").bind(parameter.oid()).persistent(false);
            ids.push(IdColumn { kind: Decoder::of(parameter).kind(), sql_type: name.fetch_one(&mut self.raw).await? });
        }
        self.raw.execute("COMMIT").await?;
        Ok(Shape { columns: statement.columns().iter().map(|column| describe_column(column).0).collect(), ids })
    }

    pub async fn read(&mut self, request: &Request<'_>, sink: &mut dyn RowSink) -> Result<(), SourceError> {
        let id_columns = &request.shape.ids;
        let is_number = matches!(id_columns[..], [IdColumn { kind: ColumnKind::Integer, .. }]);
        let array = |(index, column): (usize, &IdColumn)| format!("${}::text[]::{}[]", index + 1, column.sql_type);
        let arrays: Vec<String> = id_columns.iter().enumerate().map(array).collect();
        let sql = request.query.render(|sql, parameter| match (parameter, &arrays[..]) {
            // The subquery hides the array from the planner, which would otherwise weigh each element.
            (Parameter::Ids, _) if is_number => sql.push_str("= ANY((SELECT $1)::int8[])"),
            (Parameter::Ids, [array]) => {
                sql.push_str(&format!("= ANY((SELECT {array})::{}[])", id_columns[0].sql_type))
            }
            (Parameter::Ids, _) => sql.push_str(&format!("IN (SELECT * FROM unnest({}))", arrays.join(", "))),
            _ => sql.push_str(&instant_place(arrays.len())),
        });
        let mut query = sqlx::query(AssertSqlSafe(sql)).persistent(false);
        if is_number {
            // An id too large for any integer column matches no row.
            query = query.bind(request.ids.iter().filter_map(|id| id.parse().ok()).collect::<Vec<i64>>());
        } else {
            for index in 0..arrays.len() {
                query = query.bind(request.ids.iter().filter_map(|id| parts(id).nth(index)).collect::<Vec<&str>>());
            }
        }
        if request.query.uses(Parameter::Now) || request.query.uses(Parameter::Since) {
            query = query.bind(format!("{:.3}", request.instant));
        }

        self.begin(request.timeout).await?;
        deliver(
            self.raw.fetch_many(query),
            |row| row.columns().iter().map(describe_column).collect(),
            |row, index, decoder| match row.try_get_raw(index).as_ref().map(PgValueRef::as_bytes) {
                Ok(Ok(bytes)) => decoder.decode(bytes),
                Ok(Err(_)) => Cell::Null,
                Err(_) => MALFORMED,
            },
            sink,
        )
        .await?;
        self.raw.execute("COMMIT").await?;
        Ok(())
    }
}

fn instant_place(id_places: usize) -> String {
    format!("(${}::text::timestamptz)", id_places + 1)
}

fn describe_column(column: &PgColumn) -> (Column, Decoder) {
    let decoder = Decoder::of(column.type_info());
    (Column { name: column.name().to_owned(), kind: decoder.kind(), scale: None }, decoder)
}
