//! A cache's confirmations and staged values. They change too often for a row each, so they are appended in runs.

use anyhow::Result;
use futures_util::TryStreamExt;
use sqlx::{Connection, Row};

use super::State;
use super::records::Record;
use crate::config::Cache;
use crate::scheduler::Journal;

const RUN_BYTES: usize = 1 << 20;

impl State {
    /// Stores what `next` gives, for as long as it says that it has more, in one transaction.
    pub async fn append<T: Record>(&self, cache: &Cache, mut next: impl FnMut() -> Journal<T>) -> Result<()> {
        let mut journal = next();
        if journal.records.is_empty() && !journal.starts_afresh {
            return Ok(());
        }
        let mut connection = self.connection.lock().await;
        let mut transaction = connection.begin().await?;
        if journal.starts_afresh {
            sqlx::query("DELETE FROM journal WHERE cache = ? AND kind = ?")
                .bind(&cache.name)
                .bind(T::KIND)
                .execute(&mut *transaction)
                .await?;
        }
        loop {
            let mut records = journal.records.iter().peekable();
            while records.peek().is_some() {
                let mut run = Vec::new();
                while run.len() < RUN_BYTES
                    && let Some(record) = records.next()
                {
                    record.put(&mut run);
                }
                let insert =
                    sqlx::query("INSERT INTO journal (cache, kind, key, fingerprint, records) VALUES (?, ?, ?, ?, ?)");
                insert
                    .bind(&cache.name)
                    .bind(T::KIND)
                    .bind(cache.key.text())
                    .bind(cache.fingerprint as i64)
                    .bind(run)
                    .execute(&mut *transaction)
                    .await?;
            }
            if !journal.has_more {
                return Ok(transaction.commit().await?);
            }
            journal = next();
        }
    }

    /// Gives `take` each run, oldest first, and whether the cache's settings have changed since it was written.
    pub async fn replay<T: Record>(&self, cache: &Cache, mut take: impl FnMut(Vec<T>, bool)) -> Result<()> {
        let query = sqlx::query(
            "SELECT fingerprint, records FROM journal WHERE cache = ? AND kind = ? AND key = ? ORDER BY sequence",
        );
        let mut connection = self.connection.lock().await;
        let mut runs = query.bind(&cache.name).bind(T::KIND).bind(cache.key.text()).fetch(&mut *connection);
        while let Some(run) = runs.try_next().await? {
            let mut bytes: &[u8] = run.try_get(1)?;
            take(
                std::iter::from_fn(|| T::get(&mut bytes)).collect(),
                run.try_get::<i64, _>(0)? != cache.fingerprint as i64,
            );
        }
        Ok(())
    }
}
