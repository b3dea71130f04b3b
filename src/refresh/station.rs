//! One source at run time: its connections, budget and health. It outlives reloads, so the budget does too.

use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::breaker::Breaker;
use super::{Budget, Keeper, Limits};
use crate::source::{Fault, Lag, Source, SourceError};
use crate::time::{self, Millis, NEVER};

pub const LATENCY_BOUNDS: [Millis; 9] = [2, 5, 10, 25, 100, 250, 1000, 2500, 10_000];

#[derive(Debug, Clone, Default)]
pub struct Traffic {
    pub ids: u64,
    pub queries: u64,
    pub errors: u64,
    /// Queries that took at most each of [`LATENCY_BOUNDS`].
    pub latencies: [u64; LATENCY_BOUNDS.len()],
    pub total_latency: Millis,
    pub last_latency: Millis,
}

pub struct Station {
    pub name: String,
    pub budget: Arc<Budget>,
    source: Mutex<Arc<Source>>,
    pub(super) keepers: Mutex<Vec<Weak<Keeper>>>,
    pub(super) breaker: Mutex<Breaker>,
    /// The last measurement, and its time.
    pub(super) lag: Mutex<Option<(Lag, Millis)>>,
    pub(super) measuring_lag: tokio::sync::Mutex<()>,
    pub(super) wake: Notify,
    /// Since when the dispatcher has waited for a worker or for budget.
    pub(super) blocked_since: AtomicI64,
    paused: AtomicBool,
    traffic: Mutex<Traffic>,
}

impl Station {
    pub fn new(source: Arc<Source>, limits: Limits) -> Arc<Self> {
        let (keepers, breaker, lag, measuring_lag, wake, paused, traffic) = Default::default();
        let (name, budget, blocked_since) = (source.settings.name.clone(), Budget::new(limits), AtomicI64::new(NEVER));
        Arc::new(Self {
            name,
            budget,
            source: Mutex::new(source),
            keepers,
            breaker,
            lag,
            measuring_lag,
            wake,
            blocked_since,
            paused,
            traffic,
        })
    }

    pub fn source(&self) -> Arc<Source> {
        self.source.lock().clone()
    }

    pub fn reconfigure(&self, source: Arc<Source>, limits: Limits) {
        self.budget.set_limits(limits);
        if !Arc::ptr_eq(&self.source(), &source) {
            *self.source.lock() = source;
            *self.lag.lock() = None;
            *self.breaker.lock() = Breaker::default();
        }
    }

    pub fn is_paused(&self) -> bool {
        self.paused.load(Relaxed)
    }

    pub fn set_paused(&self, paused: bool) {
        self.paused.store(paused, Relaxed);
        self.wake.notify_one();
    }

    pub fn is_breaker_open(&self) -> bool {
        self.breaker.lock().is_open()
    }

    pub fn is_slowed(&self) -> bool {
        self.breaker.lock().is_slowed()
    }

    pub fn last_lag(&self) -> Option<Lag> {
        self.lag.lock().as_ref().map(|(lag, _)| lag.clone())
    }

    pub fn traffic(&self) -> Traffic {
        self.traffic.lock().clone()
    }

    /// Every wait here is bounded by the source's timeouts, so one that outlasts them all is a fault in keepwarm.
    pub fn is_stalled(&self) -> bool {
        let settings = &self.source().settings;
        time::now() - self.blocked_since.load(Relaxed) > 4 * settings.list_timeout + 20 * settings.timeout
    }

    /// `ids` is None for a query that is not a batch, whose time says nothing about the source's health.
    pub(super) fn record(&self, ids: Option<usize>, latency: Millis, error: Option<&SourceError>) {
        let (mut traffic, mut breaker) = (self.traffic.lock(), self.breaker.lock());
        traffic.errors += u64::from(error.is_some());
        match (error.map(|error| error.fault), ids) {
            (Some(Fault::Unavailable | Fault::Lost | Fault::Rejected), _) => breaker.failed(time::now()),
            // A wrong query is its cache's trouble, and shows that the source answers.
            (_, Some(ids)) => breaker.succeeded(ids, latency, time::now()),
            (_, None) => {}
        }
        if let Some(ids) = ids {
            traffic.ids += ids as u64;
            traffic.queries += 1;
            traffic.total_latency += latency;
            traffic.last_latency = latency;
            traffic
                .latencies
                .iter_mut()
                .zip(LATENCY_BOUNDS)
                .for_each(|(count, bound)| *count += u64::from(latency <= bound));
        }
        self.wake.notify_one();
    }
}
