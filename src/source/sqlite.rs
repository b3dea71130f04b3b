//! SQLite. Values have their own types there, so a column's declared type says only how to read them.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::Instant;

use compact_str::format_compact;
use jiff::tz::TimeZone;
use sqlx::sqlite::{SqliteColumn, SqliteConnectOptions, SqliteConnection, SqliteRow};
use sqlx::{AssertSqlSafe, Column as _, ConnectOptions, Executor, Row, SqlSafeStr, Statement, TypeInfo, ValueRef};

use super::rows::{MALFORMED, deliver};
use super::{
    Cell, Column, ColumnKind, IdColumn, Parameter, Query, Request, RowSink, Shape, SourceError, local_text, write_list,
};
use crate::config::SourceSettings;
use crate::key::{IdKind, parts};
use crate::time;

pub fn options(url: &str, settings: &SourceSettings) -> Result<SqliteConnectOptions, sqlx::Error> {
    let options: SqliteConnectOptions = url.parse()?;
    let file = settings.place.path(options.get_filename());
    Ok(options
        .filename(file)
        .read_only(true)
        .busy_timeout(time::duration(settings.timeout))
        .row_buffer_size(1024)
        .disable_statement_logging())
}

pub struct Connection {
    raw: SqliteConnection,
    zone: TimeZone,
    file: PathBuf,
    inode: u64,
    schema_version: i64,
}

impl Connection {
    pub async fn open(options: &SqliteConnectOptions, zone: TimeZone) -> Result<Self, SourceError> {
        let file = options.get_filename().to_owned();
        let inode =
            file.metadata().map_err(|error| SourceError::invalid(format!("{}: {error}", file.display())))?.ino();
        Ok(Self { raw: options.connect().await?, zone, file, inode, schema_version: 0 })
    }

    /// False once another file has been moved into the database's place.
    pub fn is_current(&self) -> bool {
        self.file.metadata().is_ok_and(|meta| meta.ino() == self.inode)
    }

    /// sqlx fixes a statement's columns when it is prepared, and panics if a later ALTER TABLE leaves fewer. So each
    /// read is a transaction that first brings the schema up to date.
    async fn begin(&mut self) -> Result<(), SourceError> {
        let sql = "BEGIN; SELECT schema_version, EXISTS (SELECT 1 FROM sqlite_schema) FROM pragma_schema_version";
        let version = self.raw.fetch_all(sql).await?.first().map_or(Ok(0), |row| row.try_get(0))?;
        if std::mem::replace(&mut self.schema_version, version) != version {
            sqlx::Connection::clear_cached_statements(&mut self.raw).await?;
        }
        Ok(())
    }

    pub async fn describe(&mut self, query: &Query, parts: usize) -> Result<Shape, SourceError> {
        self.raw.lock_handle().await?.remove_progress_handler();
        self.begin().await?;
        let statement = self.raw.prepare(AssertSqlSafe(render(query, 1, parts)).into_sql_str()).await?;
        let mut columns = Vec::new();
        for column in statement.columns() {
            let mut declared: Option<String> = None;
            if let Some(origin) = column.origin().table_column() {
                let lookup = sqlx::query_scalar("SELECT upper(type) FROM pragma_table_xinfo(?) WHERE name = ?");
                let table = origin.table.rsplit('.').next().unwrap_or_default();
                declared = lookup.bind(table).bind(&*origin.name).fetch_optional(&mut self.raw).await?;
            }
            columns.push(declared_column(column.name(), &declared.unwrap_or_default()));
        }
        self.raw.execute("COMMIT").await?;
        Ok(Shape { columns, ids: Vec::new() })
    }

    pub async fn read(&mut self, request: &Request<'_>, sink: &mut dyn RowSink) -> Result<(), SourceError> {
        let deadline = Instant::now() + time::duration(request.timeout);
        self.raw.lock_handle().await?.set_progress_handler(10_000, move || Instant::now() < deadline);
        // An expression converts nothing, so there an id is offered both as a number and as text.
        let id_columns = &request.shape.ids;
        let spellings: &[bool] =
            if id_columns.iter().any(|column| column.kind == ColumnKind::Untyped) { &[true, false] } else { &[true] };
        let mut query =
            sqlx::query(AssertSqlSafe(render(request.query, request.ids.len() * spellings.len(), id_columns.len())));
        for parameter in request.query.parameters() {
            if parameter != Parameter::Ids {
                query = query.bind(local_text(request.instant, &self.zone));
                continue;
            }
            for (id, &numeric) in request.ids.iter().flat_map(|id| spellings.iter().map(move |numeric| (id, numeric))) {
                for (part, IdColumn { kind, .. }) in parts(id).zip(id_columns) {
                    let is_number = match kind {
                        ColumnKind::Untyped => numeric && IdKind::Integer.check(part).is_ok(),
                        kind => *kind == ColumnKind::Integer,
                    };
                    query = if is_number { query.bind(part.parse::<i64>().ok()) } else { query.bind(part) };
                }
            }
        }

        self.begin().await?;
        let describe = |column: &SqliteColumn| {
            let known = request.shape.columns.iter().find(|known| known.name == column.name());
            let column = known.cloned().unwrap_or_else(|| declared_column(column.name(), ""));
            (column.clone(), column)
        };
        deliver(
            self.raw.fetch_many(query),
            |row| row.columns().iter().map(describe).collect(),
            |row, index, column| cell(row, index, column).unwrap_or(MALFORMED),
            sink,
        )
        .await?;
        self.raw.execute("COMMIT").await?;
        Ok(())
    }
}

fn render(query: &Query, ids: usize, parts: usize) -> String {
    query.render(|sql, parameter| match parameter {
        Parameter::Ids => {
            // SQLite uses an index for row values only when they come from a SELECT.
            sql.push_str(if parts > 1 { "IN (SELECT * FROM (VALUES " } else { "IN (" });
            write_list(sql, ids, parts, |_| "?");
            sql.push_str(if parts > 1 { "))" } else { ")" });
        }
        _ => sql.push('?'),
    })
}

fn declared_column(name: &str, declared: &str) -> Column {
    let has = |words: &[&str]| words.iter().any(|word| declared.contains(word));
    let kind = match declared {
        "" | "ANY" => ColumnKind::Untyped,
        _ if has(&["JSON"]) => ColumnKind::Json,
        _ if has(&["BOOL"]) => ColumnKind::Boolean,
        _ if has(&["DATETIME", "TIMESTAMP"]) => ColumnKind::Local,
        _ if has(&["INT"]) => ColumnKind::Integer,
        _ if has(&["DECIMAL", "NUMERIC"]) => ColumnKind::Decimal,
        _ if has(&["BLOB"]) => ColumnKind::Bytes,
        _ => ColumnKind::Text,
    };
    let scale = declared.split_once(',').and_then(|(_, scale)| scale.trim_matches([' ', ')']).parse().ok());
    Column { name: name.to_owned(), kind, scale }
}

fn cell<'r>(row: &'r SqliteRow, index: usize, column: &Column) -> Result<Cell<'r>, sqlx::Error> {
    let value = row.try_get_raw(index)?;
    let stored = match value.type_info().name() {
        _ if value.is_null() => Cell::Null,
        "INTEGER" => Cell::Int(row.try_get_unchecked(index)?),
        "REAL" => Cell::F64(row.try_get_unchecked(index)?),
        "BLOB" => Cell::Bytes(row.try_get_unchecked(index)?),
        _ => Cell::text(row.try_get_unchecked(index)?),
    };
    Ok(match (column.kind, stored) {
        (ColumnKind::Boolean, Cell::Int(number @ (0 | 1))) => Cell::Bool(number == 1),
        (ColumnKind::Decimal, Cell::Int(number)) => decimal(&number.to_string(), column.scale),
        (ColumnKind::Decimal, Cell::F64(number)) if number.is_finite() => decimal(&number.to_string(), column.scale),
        (ColumnKind::Json, Cell::Text(std::borrow::Cow::Borrowed(text))) => Cell::Json(text),
        (ColumnKind::Local, Cell::Text(text)) => {
            text.parse().map(Cell::Instant).or_else(|_| text.parse().map(Cell::Local)).unwrap_or(Cell::Text(text))
        }
        (_, stored) => stored,
    })
}

/// Pads to the declared scale, and never rounds.
fn decimal(digits: &str, scale: Option<u8>) -> Cell<'static> {
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    match usize::from(scale.unwrap_or(0)) {
        0 => Cell::Decimal(digits.into()),
        scale => Cell::Decimal(format_compact!("{whole}.{fraction:0<scale$}")),
    }
}
