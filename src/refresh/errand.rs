//! Waiting for reads that a command or a reader has asked for.

use std::sync::Arc;

use super::{Failure, Keeper};
use crate::scheduler::{ErrandId, Lane, Progress};
use crate::time::{self, SECOND};

impl Keeper {
    /// Has each id read. With `afresh`, a read that is already under way does not count.
    pub fn errand<'a>(self: &Arc<Self>, ids: impl Iterator<Item = &'a str>, lane: Lane, afresh: bool) -> Errand {
        let failures = self.streak.lock().failures_in_a_row;
        Errand { id: self.edit().begin_errand(ids, lane, afresh, time::now()), keeper: self.clone(), failures }
    }
}

/// Reads that someone waits for. Dropping it calls off the rest.
pub struct Errand {
    keeper: Arc<Keeper>,
    id: ErrandId,
    /// How many batches had failed in a row when it began.
    failures: u32,
}

impl Errand {
    pub fn progress(&self) -> Progress {
        self.keeper.agenda().progress(self.id)
    }

    /// Waits for every key, or fails once the cache is held or `tries` batches in a row have failed.
    pub async fn finish(&self, tries: u32) -> anyhow::Result<Progress> {
        let keeper = &self.keeper;
        loop {
            let finished = keeper.finished.notified();
            let progress = self.progress();
            if progress.done() == progress.keys {
                return Ok(progress);
            }
            anyhow::ensure!(
                !keeper.retired.is_cancelled(),
                "cache {} was reloaded or stopped meanwhile",
                keeper.cache.name
            );
            anyhow::ensure!(
                !keeper.station.is_paused(),
                "source {0} is paused. Run `keepwarm resume {0} --source`",
                keeper.station.name
            );
            let last = keeper.failure();
            let in_a_row = keeper.streak.lock().failures_in_a_row;
            let since = in_a_row.checked_sub(self.failures).unwrap_or(in_a_row);
            match (last, keeper.guard.lock().hold.clone()) {
                (Some(Failure::Held), Some(hold)) if since > 0 => {
                    anyhow::bail!(
                        "cache {} is held: {}. {}",
                        keeper.cache.name,
                        hold.reason,
                        hold.remedy(&keeper.cache.name)
                    )
                }
                (Some(failure), _) if since >= tries => anyhow::bail!("cache {}: {failure}", keeper.cache.name),
                _ => {}
            }
            let _ = tokio::time::timeout(time::duration(SECOND / 4), finished).await;
        }
    }
}

impl Drop for Errand {
    fn drop(&mut self) {
        self.keeper.edit().end_errand(self.id, time::now());
    }
}
