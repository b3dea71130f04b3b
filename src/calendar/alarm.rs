//! Wakes the daemon at the calendar's next edge, through tokio-cron-scheduler.

use std::sync::Arc;

use jiff::Timestamp;
use tokio::sync::Notify;
use tokio_cron_scheduler::{Job, JobScheduler, JobSchedulerError};

use crate::time::{self, Millis, SECOND};

/// The cron crate counts whole seconds and ticks twice in each, so it rings this early and a timer does the rest.
const EARLY: Millis = 2 * SECOND;

/// The crate freezes a zoned job's UTC offset, so it only ever gets one job, for one instant.
pub struct Alarm {
    scheduler: JobScheduler,
    pending: Option<(Timestamp, Job)>,
    bell: Arc<Notify>,
}

impl Alarm {
    pub async fn start() -> Result<Self, JobSchedulerError> {
        let scheduler = JobScheduler::new().await?;
        scheduler.start().await?;
        Ok(Self { scheduler, pending: None, bell: Arc::default() })
    }

    /// Replaces the pending alarm.
    pub async fn set(&mut self, at: Option<Timestamp>) -> Result<(), JobSchedulerError> {
        if self.pending.as_ref().map(|pending| pending.0) == at {
            return Ok(());
        }
        if let Some((_, job)) = self.pending.take() {
            self.scheduler.remove(&job.guid()).await?;
        }
        let Some(at) = at else { return Ok(()) };
        let bell = self.bell.clone();
        let job = Job::new_one_shot(time::duration(left(at) - EARLY), move |_, _| bell.notify_one())?;
        self.scheduler.add(job.clone()).await?;
        self.pending = Some((at, job));
        Ok(())
    }

    /// Returns at the alarm's instant on the wall clock, and never before. Safe to cancel.
    pub async fn rung(&self) {
        let Some((at, _)) = self.pending else { return std::future::pending().await };
        while Timestamp::now() < at {
            if left(at) > EARLY + SECOND {
                self.bell.notified().await;
            } else {
                time::sleep(left(at).max(1)).await;
            }
        }
    }
}

fn left(at: Timestamp) -> Millis {
    at.as_millisecond() - Timestamp::now().as_millisecond()
}
