//! Whether a source's budget meets what a rule asks of it. Rates are ids each second, and times are seconds.

use super::text::{count, number, rate};
use crate::config::Rule;
use crate::refresh::Limits;
use crate::time::{self, Millis};

pub struct Demand<'a> {
    pub rule: &'a Rule,
    pub keys: f64,
    /// To warm one key.
    pub reads_each: f64,
    /// The steady reads of one of its keys, of the source's other listed keys, and of all its listed keys.
    pub frequency: f64,
    pub others: f64,
    pub listed_rate: f64,
    pub limits: Limits,
    /// Of a full batch.
    pub latency: f64,
}

impl Demand<'_> {
    pub fn own_rate(&self) -> f64 {
        self.keys * self.frequency
    }

    fn by_workers(&self) -> f64 {
        (self.limits.workers * self.limits.batch) as f64 / self.latency
    }

    /// What the source really gives. An id stays in the ledger for as long as its query runs.
    pub fn pace(&self) -> f64 {
        let by_ledger = (self.limits.rate + self.limits.batch) as f64 / (1.0 + self.latency);
        by_ledger.min(self.limits.rate as f64).min(self.by_workers())
    }

    fn reads(&self) -> f64 {
        self.keys * self.reads_each
    }

    /// After one period the keys that were filled first need renewing, which slows the rest: that period, and the
    /// average rate of those renewals.
    fn renewals(&self) -> (f64, f64) {
        (self.rule.cache.timing.period(false, self.rule.refresh) as f64 / 1000.0, 0.75 * self.own_rate())
    }

    /// None if the budget leaves nothing for it.
    pub fn warm_up_seconds(&self) -> Option<f64> {
        let ((period, renewing), spare) = (self.renewals(), self.pace() - self.others);
        match self.reads() / spare {
            _ if spare <= 0.0 => None,
            seconds if seconds <= period => Some(seconds),
            _ => (spare > self.own_rate()).then(|| (self.reads() - renewing * period) / (spare - renewing)),
        }
    }

    /// Why the keys cannot be kept, if they cannot.
    pub fn steady_shortfall(&self) -> Option<String> {
        (self.listed_rate > self.pace()).then(|| {
            let others = if self.others >= 0.5 {
                format!(", and other rules need {}", rate(self.others))
            } else {
                String::new()
            };
            format!(
                "rule {}: {} read every {} need {}{others}, but source {} gives {}. {}, or lengthen ttl",
                self.rule.name,
                count(self.keys as u64, "key"),
                human(1.0 / self.frequency),
                rate(self.own_rate()),
                self.rule.cache.source,
                rate(self.pace()),
                self.remedy(self.listed_rate)
            )
        })
    }

    /// Why they cannot be warmed within the lead, if they cannot.
    pub fn lead_shortfall(&self) -> Option<String> {
        let (lead, takes, (period, renewing)) =
            (self.rule.calendar.lead as f64 / 1000.0, self.warm_up_seconds(), self.renewals());
        (lead > 0.0 && takes.is_none_or(|seconds| seconds > lead)).then(|| {
            let needed = self.others + (self.reads() + renewing * (lead - period).max(0.0)) / lead;
            format!(
                "rule {}: {} × {} reads = {} reads, which at {} to spare {}, but lead is {}. {}, or lengthen lead",
                self.rule.name,
                count(self.keys as u64, "key"),
                self.reads_each,
                number(self.reads() as u64),
                rate((self.pace() - self.others).max(0.0)),
                takes.map_or("never end".into(), |seconds| format!("take {}", human(seconds))),
                human(lead),
                self.remedy(needed.max(self.listed_rate))
            )
        })
    }

    fn remedy(&self, needed: f64) -> String {
        let rate = (needed * (1.0 + self.latency).max(1.1)).max(self.limits.rate as f64).ceil();
        let workers = (needed * 1.1 * self.latency / self.limits.batch as f64).ceil();
        let workers = if needed > self.by_workers() {
            format!(" and workers = {workers}, since a query takes {}", human(self.latency))
        } else {
            String::new()
        };
        format!("Set rate = {rate}{workers} for source {}", self.rule.cache.source)
    }
}

fn human(seconds: f64) -> String {
    time::human((seconds * 1000.0).round() as Millis)
}
