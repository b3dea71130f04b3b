//! What outlives the process, in SQLite: the last good plan, list versions, confirmations, pauses and history.

mod folder;
mod journal;
mod lists;
mod records;

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::migrate::MigrateError;
use sqlx::sqlite::{SqliteAutoVacuum, SqliteConnectOptions, SqliteConnection, SqliteJournalMode, SqliteSynchronous};
use sqlx::{ConnectOptions, Connection, Executor};

use crate::config::Document;
pub use folder::Folder;
pub use lists::{Feed, LastList};

const FILE: &str = "state.db";

#[derive(Debug, Clone, Copy)]
pub enum Topic {
    /// By cache.
    Shape,
    Guard,
    Hot,
    /// By rule.
    History,
    /// One of each, with an empty name.
    Pauses,
    Dips,
    Instance,
}

impl Topic {
    fn stored(self) -> &'static str {
        match self {
            Self::Shape => "shape",
            Self::Guard => "guard",
            Self::Hot => "hot",
            Self::History => "history",
            Self::Pauses => "pauses",
            Self::Dips => "dips",
            Self::Instance => "instance",
        }
    }
}

pub struct State {
    connection: tokio::sync::Mutex<SqliteConnection>,
    /// A digest of each fact that this process has stored. Most are offered ten times a second, and rarely change.
    stored_facts: parking_lot::Mutex<HashMap<(&'static str, String), u64>>,
}

impl State {
    /// Creates or migrates the database. Holding `folder` makes this the only writer.
    pub async fn open(folder: &Folder) -> Result<Self> {
        let path = folder.path().join(FILE);
        let context = || format!("cannot open the state in {}", path.display());
        folder.create_file(FILE).with_context(context)?;
        let options = options(&path)
            .page_size(16_384)
            .auto_vacuum(SqliteAutoVacuum::Incremental)
            .journal_mode(SqliteJournalMode::Wal);
        let mut connection = options.pragma("journal_size_limit", "16777216").connect().await.with_context(context)?;
        match sqlx::migrate!().run_direct(None, &mut connection, false).await {
            Err(MigrateError::VersionMissing(version)) => anyhow::bail!(
                "{} was written by a newer keepwarm (state version {version}), and has been left as it is. Run that release, or move the file away to start without its feeds and pauses",
                path.display()
            ),
            result => result.with_context(context)?,
        }
        Ok(Self::on(connection))
    }

    /// Opens the database for reading beside a daemon, if it exists and this user may.
    pub async fn peek(folder: &Path) -> Option<Self> {
        options(&folder.join(FILE)).read_only(true).connect().await.ok().map(Self::on)
    }

    fn on(connection: SqliteConnection) -> Self {
        Self { connection: connection.into(), stored_facts: Default::default() }
    }

    pub async fn fact<T: DeserializeOwned>(&self, topic: Topic, name: &str) -> Result<Option<T>> {
        let query =
            sqlx::query_scalar("SELECT json FROM fact WHERE topic = ? AND name = ?").bind(topic.stored()).bind(name);
        let json: Option<String> = query.fetch_optional(&mut *self.connection.lock().await).await?;
        json.map(|json| {
            serde_json::from_str(&json).with_context(|| format!("the stored {} {name} is damaged", topic.stored()))
        })
        .transpose()
    }

    pub async fn set_fact(&self, topic: Topic, name: &str, value: &impl Serialize) -> Result<()> {
        let (json, mut connection) = (serde_json::to_string(value)?, self.connection.lock().await);
        let (place, digest) = ((topic.stored(), name.to_owned()), xxhash_rust::xxh3::xxh3_64(json.as_bytes()));
        // It is taken out meanwhile, since nobody knows what a write that fails or is dropped has left.
        if self.stored_facts.lock().remove(&place) != Some(digest) {
            let sql = "INSERT INTO fact VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET json = ?3 WHERE json <> ?3";
            sqlx::query(sql).bind(topic.stored()).bind(name).bind(json).execute(&mut *connection).await?;
        }
        self.stored_facts.lock().insert(place, digest);
        Ok(())
    }

    /// Returns once all that was written would survive a power cut. Other writes survive only a crash.
    pub async fn sync(&self) -> Result<()> {
        self.connection.lock().await.execute("PRAGMA wal_checkpoint(FULL)").await?;
        Ok(())
    }

    pub async fn last_schedules(&self) -> Result<Vec<Arc<Document>>> {
        let query = sqlx::query_as("SELECT path, text FROM schedule_file ORDER BY path");
        let rows: Vec<(String, String)> = query.fetch_all(&mut *self.connection.lock().await).await?;
        Ok(rows.into_iter().map(|(path, text)| Arc::new(Document { path: path.into(), text })).collect())
    }

    /// Stores a plan that loaded whole together with its lists, and drops what only earlier plans needed.
    pub async fn save_plan(
        &self,
        documents: &[Arc<Document>],
        lists: &[LastList<'_>],
        rules: &[&str],
        caches: &[&str],
    ) -> Result<()> {
        let mut connection = self.connection.lock().await;
        let mut transaction = connection.begin().await?;
        transaction.execute("DELETE FROM schedule_file").await?;
        for document in documents {
            let insert = sqlx::query("INSERT INTO schedule_file VALUES (?, ?)");
            insert.bind(document.path.to_string_lossy()).bind(&document.text).execute(&mut *transaction).await?;
        }
        for list in lists {
            lists::save(&mut transaction, list).await?;
        }
        // Feeds and histories stay: a rule's file may only have been moved away for a while.
        for (sql, names) in [
            ("DELETE FROM last_list WHERE rule NOT IN (SELECT value FROM json_each(?))", rules),
            ("DELETE FROM journal WHERE cache NOT IN (SELECT value FROM json_each(?))", caches),
        ] {
            sqlx::query(sql).bind(serde_json::to_string(names)?).execute(&mut *transaction).await?;
        }
        transaction.commit().await?;
        connection.execute("PRAGMA incremental_vacuum").await?;
        Ok(())
    }
}

fn options(path: &Path) -> SqliteConnectOptions {
    SqliteConnectOptions::new()
        .filename(path)
        .synchronous(SqliteSynchronous::Normal)
        .busy_timeout(Duration::from_secs(5))
        .row_buffer_size(2)
        .disable_statement_logging()
}
