//! Tells the log and systemd what has changed.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use jiff::Timestamp;
use sd_notify::NotifyState;

use super::{notify, reload};
use crate::calendar::Phase;
use crate::engine::{Engine, Event, Severity, Trouble, remember};
use crate::ops::Status;
use crate::time::{self, MINUTE, Millis, SECOND};

/// What has been said already.
#[derive(Default)]
struct Said {
    /// By topic, with the time.
    troubles: BTreeMap<String, (Trouble, Millis)>,
    phases: BTreeMap<String, Phase>,
    summary: String,
}

/// The watchdog is fed only while the scheduler makes progress.
pub async fn announce(engine: Arc<Engine>) -> Result<()> {
    let (watchdog, mut said) =
        (sd_notify::watchdog_enabled().map(|timeout| timeout.as_millis() as Millis), Said::default());
    loop {
        let status = Status::of(&engine, MINUTE);
        said.log_troubles(&engine, &status.troubles, time::now());
        said.log_phases(&status);
        if status.summary != said.summary {
            said.summary = status.summary;
            notify(&[NotifyState::Status(&said.summary.replace('\n', " "))]);
        }
        if watchdog.is_some() && !status.is_stalled {
            notify(&[NotifyState::Watchdog]);
        }
        time::sleep(watchdog.map_or(SECOND / 2, |timeout| (timeout / 3).min(SECOND / 2))).await;
    }
}

impl Said {
    fn log_troubles(&mut self, engine: &Engine, troubles: &[Trouble], now: Millis) {
        for (topic, _) in
            self.troubles.extract_if(.., |topic, _| troubles.iter().all(|trouble| trouble.topic != *topic))
        {
            tracing::info!("resolved: {topic}");
        }
        for trouble in troubles {
            if self.troubles.get(&trouble.topic).is_some_and(|(old, at)| !is_news(trouble, old, now - at)) {
                continue;
            }
            match trouble.severity {
                Severity::Error => tracing::error!("{trouble}"),
                Severity::Warning => tracing::warn!("{trouble}"),
            }
            let event = Event { at: Timestamp::now(), severity: trouble.severity, message: trouble.message.clone() };
            remember(&mut engine.vitals.lock().events, 30, event);
            self.troubles.insert(trouble.topic.clone(), (trouble.clone(), now));
        }
    }

    fn log_phases(&mut self, status: &Status) {
        for rule in
            status.rules.iter().filter(|rule| self.phases.insert(rule.name.clone(), rule.phase) != Some(rule.phase))
        {
            let state = match rule.phase {
                Phase::Waiting => "is waiting",
                Phase::Lead => "is warming",
                Phase::Open => "is open",
                Phase::Ended => "has ended",
            };
            tracing::info!(rule = rule.name, keys = rule.listed, "the rule {state}");
        }
    }
}

/// Whether a trouble that was logged as `old`, `age` ago, is worth another line.
fn is_news(new: &Trouble, old: &Trouble, age: Millis) -> bool {
    // A count in the message changes all the time, so that alone is not news. A file's line number is.
    let words = |trouble: &Trouble| trouble.message.replace(|c: char| c.is_ascii_digit(), "");
    let has_changed = if new.topic == reload::TOPIC {
        new.message != old.message
    } else {
        age > 10 * SECOND && words(new) != words(old)
    };
    has_changed || age > 5 * MINUTE
}
