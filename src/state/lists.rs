//! Stored lists: the last good one of each rule, and the versions that were fed.

use anyhow::Result;
use sqlx::{Connection, SqliteConnection};

use super::State;
use crate::whitelist::IdList;

/// How many versions of a fed list `--undo` can go back through.
const VERSIONS: i64 = 10;

pub struct LastList<'a> {
    pub rule: &'a str,
    /// What the list was read from and for. It is used again only for the same.
    pub origin: &'a str,
    pub ids: &'a IdList,
}

pub struct Feed {
    pub version: i64,
    pub file: String,
    pub ids: IdList,
}

pub(super) async fn save(connection: &mut SqliteConnection, list: &LastList<'_>) -> Result<()> {
    let digest = list.ids.digest() as i64;
    let same = sqlx::query("SELECT 1 FROM last_list WHERE rule = ? AND origin = ? AND digest = ?")
        .bind(list.rule)
        .bind(list.origin)
        .bind(digest);
    if same.fetch_optional(&mut *connection).await?.is_none() {
        let (ids, lines) = list.ids.to_stored();
        let insert = sqlx::query("INSERT OR REPLACE INTO last_list VALUES (?, ?, ?, ?, ?)");
        insert.bind(list.rule).bind(list.origin).bind(digest).bind(ids).bind(lines).execute(connection).await?;
    }
    Ok(())
}

impl State {
    pub async fn save_list(&self, list: &LastList<'_>) -> Result<()> {
        save(&mut *self.connection.lock().await, list).await
    }

    /// Whether the rule's last good list has ids, and came from somewhere else than `origin`.
    pub async fn has_other_list(&self, rule: &str, origin: &str) -> Result<bool> {
        let query = sqlx::query("SELECT 1 FROM last_list WHERE rule = ? AND origin <> ? AND length(lines) > 0");
        Ok(query.bind(rule).bind(origin).fetch_optional(&mut *self.connection.lock().await).await?.is_some())
    }

    pub async fn last_list(&self, rule: &str, origin: &str) -> Result<Option<IdList>> {
        let query =
            sqlx::query_as("SELECT ids, lines FROM last_list WHERE rule = ? AND origin = ?").bind(rule).bind(origin);
        let row: Option<(String, Vec<u8>)> = query.fetch_optional(&mut *self.connection.lock().await).await?;
        Ok(row.map(|(ids, lines)| IdList::from_stored(ids, &lines)))
    }

    /// The version in force, or the one `back` versions before it.
    pub async fn feed(&self, rule: &str, back: u32) -> Result<Option<Feed>> {
        let query = sqlx::query_as(
            "SELECT version, file, ids, lines FROM feed WHERE rule = ? ORDER BY version DESC LIMIT 1 OFFSET ?",
        );
        let row: Option<(i64, String, String, Vec<u8>)> =
            query.bind(rule).bind(back).fetch_optional(&mut *self.connection.lock().await).await?;
        Ok(row.map(|(version, file, ids, lines)| Feed { version, file, ids: IdList::from_stored(ids, &lines) }))
    }

    /// Makes `feed` the version in force, whether it is a new one or an earlier one. It is on disk when this returns.
    pub async fn set_feed(&self, rule: &str, feed: &Feed) -> Result<()> {
        let mut connection = self.connection.lock().await;
        sqlx::query("PRAGMA synchronous = FULL").execute(&mut *connection).await?;
        let write = async {
            let mut transaction = connection.begin().await?;
            let prune = sqlx::query("DELETE FROM feed WHERE rule = ?1 AND (version > ?2 OR version <= ?2 - ?3)");
            prune.bind(rule).bind(feed.version).bind(VERSIONS).execute(&mut *transaction).await?;
            let (ids, lines) = feed.ids.to_stored();
            let insert = sqlx::query("INSERT OR IGNORE INTO feed VALUES (?, ?, ?, ?, ?)");
            insert
                .bind(rule)
                .bind(feed.version)
                .bind(&feed.file)
                .bind(ids)
                .bind(lines)
                .execute(&mut *transaction)
                .await?;
            transaction.commit().await
        };
        let written = write.await;
        let _ = sqlx::query("PRAGMA synchronous = NORMAL").execute(&mut *connection).await;
        Ok(written?)
    }
}
