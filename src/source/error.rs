//! Why a read failed. No variant means "no such row": only a successful read can say that.

use crate::problem::redact;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    /// The source could not be reached, or gave up on the query. Nothing is running on it.
    Unavailable,
    /// The connection broke or fell silent, so the query may run on until the server's own timeout.
    Lost,
    /// This user may not read that. It can change at any moment, and other queries may work.
    Denied,
    /// The query is wrong for this database.
    Invalid,
    /// One of the batch's ids or rows made the query fail. The others can be read without it.
    Data,
    /// An HTTP service answered one id with an error.
    Rejected,
}

#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct SourceError {
    pub fault: Fault,
    pub message: String,
}

impl SourceError {
    pub fn new(fault: Fault, message: impl AsRef<str>) -> Self {
        Self { fault, message: redact(message.as_ref()) }
    }

    pub fn invalid(message: impl AsRef<str>) -> Self {
        Self::new(Fault::Invalid, message)
    }
}

impl From<sqlx::Error> for SourceError {
    fn from(error: sqlx::Error) -> Self {
        if let sqlx::Error::Protocol(_) = error {
            return Self::new(
                Fault::Lost,
                "the server answers as another kind of database would: check the url's scheme and port",
            );
        }
        let Some(database) = error.as_database_error() else { return Self::new(Fault::Lost, error.to_string()) };
        let state = database.code().unwrap_or_default();
        let fault = if let Some(mysql) = database.try_downcast_ref::<sqlx::mysql::MySqlDatabaseError>() {
            match mysql.number() {
                1046 => return Self::new(Fault::Unavailable, "no database is selected: end the url with /DATABASE"),
                1044 | 1045 | 1142 | 1143 | 1227 | 1370 => Fault::Denied,
                // An unknown database, and limits on connections, share a class with syntax errors.
                1049 | 1203 | 1226 | 1461 => Fault::Unavailable,
                // Text that the column's character set cannot hold.
                1267 | 1270 | 1271 | 3988 => Fault::Data,
                1052 | 1111 | 1241 => Fault::Invalid,
                _ => by_sqlstate(&state),
            }
        } else if database.try_downcast_ref::<sqlx::sqlite::SqliteError>().is_some() {
            let in_the_data =
                ["malformed JSON", "integer overflow"].iter().any(|cause| database.message().contains(cause));
            match state.as_ref() {
                "1" if in_the_data => Fault::Data,
                "1" | "8" => Fault::Invalid,
                _ => Fault::Unavailable,
            }
        } else {
            by_sqlstate(&state)
        };
        // A data error quotes the value that caused it, and values stay out of logs.
        match database.message().split_once(['"', '\'']).filter(|_| fault == Fault::Data) {
            Some((cause, _)) => Self::new(fault, format!("{}(SQLSTATE {state})", cause)),
            None => Self::new(fault, database.message()),
        }
    }
}

fn by_sqlstate(state: &str) -> Fault {
    match state.get(..2) {
        _ if state == "42501" => Fault::Denied,
        Some("42" | "0A" | "3F") => Fault::Invalid,
        _ if state == "25006" => Fault::Invalid,
        Some("21" | "22") => Fault::Data,
        _ => Fault::Unavailable,
    }
}
