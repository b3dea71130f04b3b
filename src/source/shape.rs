//! A query's columns, as far as keepwarm needs to know them.

use serde::{Deserialize, Serialize};

use super::http;
use crate::key::{IdKind, KeySpace, Template};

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
    pub fn key_space(&self, template: &Template) -> KeySpace {
        let kind = |column: &IdColumn| match column.kind {
            ColumnKind::Integer | ColumnKind::Decimal => IdKind::Integer,
            ColumnKind::Uuid => IdKind::Uuid,
            _ if column.sql_type == http::ID_TYPE => IdKind::UrlText,
            _ => IdKind::Text,
        };
        KeySpace { template: template.clone(), kinds: self.ids.iter().map(kind).collect() }
    }
}

/// Databases fold the case of unquoted names, each its own way.
pub fn find_column(columns: &[Column], name: &str) -> Option<usize> {
    let exact = columns.iter().position(|column| column.name == name);
    exact.or_else(|| columns.iter().position(|column| column.name.eq_ignore_ascii_case(name)))
}
