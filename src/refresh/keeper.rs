//! One cache at run time: its agenda and guard, and the Redis and source that it works between.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::bloom::Bloom;
use super::guard::{Guard, MarkerCap};
use super::streak::Streak;
use super::{Counter, Failure, Station};
use crate::cache::{CacheError, Kind, Observation, Redis};
use crate::config::Cache;
use crate::key::{Id, KeySpace};
use crate::scheduler::Agenda;
use crate::source::{Shape, SourceError};
use crate::time::{self, Millis, SECOND};
use crate::value::Encoder;

/// About the most value bytes in one batch, so that large values do not multiply memory.
pub(super) const BATCH_BYTES: usize = 1 << 20;

pub struct Keeper {
    pub cache: Arc<Cache>,
    pub space: KeySpace,
    pub station: Arc<Station>,
    pub redis: Arc<Redis>,
    pub guard: Mutex<Guard>,
    /// Cancelled when a reload replaces the cache, or the daemon stops.
    pub retired: CancellationToken,
    agenda: Mutex<Agenda>,
    pub(super) shape: Mutex<Arc<Shape>>,
    pub(super) vetting: tokio::sync::Mutex<()>,
    pub(super) markers: Mutex<MarkerCap>,
    pub(super) bloom: Mutex<Bloom>,
    pub(super) to_copy: Mutex<Vec<Id>>,
    pub(super) copy_wake: Notify,
    pub(super) wake: Notify,
    pub(super) heartbeat: AtomicI64,
    pub(super) load_time: AtomicI64,
    pub(super) finished: Notify,
    pub(super) streak: Mutex<Streak>,
    typical_bytes: AtomicUsize,
    /// The last keys that were observed were all absent.
    is_cold: AtomicBool,
    sample: Mutex<Option<Bytes>>,
    counters: [AtomicU64; Counter::ALL.len()],
}

/// The locked agenda. Letting go of it wakes whoever has work as a result.
pub struct Editing<'a> {
    agenda: MutexGuard<'a, Agenda>,
    keeper: &'a Keeper,
}

impl Keeper {
    pub fn new(cache: Arc<Cache>, shape: Arc<Shape>, station: Arc<Station>, redis: Arc<Redis>) -> Arc<Self> {
        let (guard, retired, is_cold, vetting, markers, bloom, to_copy, copy_wake, wake, load_time) =
            Default::default();
        let (finished, streak, sample, counters) = Default::default();
        Arc::new(Self {
            space: shape.key_space(&cache.key),
            agenda: Mutex::new(Agenda::new(cache.timing, time::now())),
            shape: Mutex::new(shape),
            heartbeat: AtomicI64::new(time::now()),
            // Until a value has been seen, batches are small.
            typical_bytes: AtomicUsize::new(BATCH_BYTES / 16),
            cache,
            station,
            redis,
            guard,
            retired,
            is_cold,
            vetting,
            markers,
            bloom,
            to_copy,
            copy_wake,
            wake,
            load_time,
            finished,
            streak,
            sample,
            counters,
        })
    }

    /// Starts its background work, which ends when it is retired.
    pub fn start(self: &Arc<Self>) {
        self.station.keepers.lock().push(Arc::downgrade(self));
        let keeper = self.clone();
        tokio::spawn(
            self.retired
                .clone()
                .run_until_cancelled_owned(async move { tokio::join!(keeper.watch(), keeper.keep_copies()) }),
        );
    }

    /// For reading, and for changes that make no work.
    pub fn agenda(&self) -> MutexGuard<'_, Agenda> {
        self.agenda.lock()
    }

    pub fn edit(&self) -> Editing<'_> {
        Editing { agenda: self.agenda.lock(), keeper: self }
    }

    /// Redis has said that these keys changed. They may be any cache's.
    pub fn notice(&self, keys: &[&str]) {
        let (mut agenda, now) = (self.edit(), time::now());
        for id in keys.iter().filter_map(|key| self.cache.key.id_of(key)) {
            if agenda.notice(&id, now) {
                self.copy_later(&id);
            }
        }
    }

    /// Some keys that have just expired or been removed.
    pub fn gone_since(&self, since: Millis) -> Vec<String> {
        self.agenda().gone_since(since).take(20).map(|id| self.cache.key.render(id)).collect()
    }

    pub fn kind(&self) -> Kind {
        self.cache.style.format.kind()
    }

    pub fn shape(&self) -> Arc<Shape> {
        self.shape.lock().clone()
    }

    pub fn encoder(&self) -> Result<Encoder<'_>, SourceError> {
        Encoder::new(&self.cache.style, &self.shape().columns).map_err(|(_, cause, _)| SourceError::invalid(cause))
    }

    pub async fn observe(&self, keys: &[&str]) -> Result<Vec<Option<Observation>>, CacheError> {
        let observed = self.redis.observe(keys, self.kind(), self.typical_bytes(), self.is_cold.load(Relaxed)).await?;
        let sizes = || observed.iter().flatten().map(|observation| observation.stored().len()).filter(|&size| size > 0);
        self.learn_size(sizes().sum(), sizes().count(), None);
        self.is_cold.store(keys.len() > 1 && sizes().next().is_none(), Relaxed);
        Ok(observed)
    }

    pub fn typical_bytes(&self) -> usize {
        self.typical_bytes.load(Relaxed)
    }

    /// The most keys whose values may be in memory at once.
    pub fn most_keys(&self) -> usize {
        (BATCH_BYTES / self.typical_bytes()).clamp(1, 5000)
    }

    /// The estimate rises at once and falls by steps, since a batch of markers says little about rows.
    pub(super) fn learn_size(&self, bytes: usize, values: usize, example: Option<&Bytes>) {
        if let Some(average) = bytes.checked_div(values) {
            self.typical_bytes.store(average.max(self.typical_bytes() / 8).max(1), Relaxed);
        }
        if let Some(example) = example {
            self.sample.lock().get_or_insert_with(|| Bytes::copy_from_slice(example));
        }
    }

    /// One of the cache's own values, against which a raw value's format can be judged.
    pub(super) fn sample(&self) -> Option<Bytes> {
        self.sample.lock().clone()
    }

    pub fn count(&self, counter: Counter) -> u64 {
        self.counters[counter as usize].load(Relaxed)
    }

    pub(super) fn bump(&self, counter: Counter) {
        self.counters[counter as usize].fetch_add(1, Relaxed);
    }

    /// The failure that the last batch met, if it did.
    pub fn failure(&self) -> Option<Failure> {
        self.streak.lock().failure.clone()
    }

    /// Lets the next batch start at once, as after `accept`.
    pub fn retry_now(&self) {
        *self.streak.lock() = Streak::default();
        self.station.wake.notify_one();
    }

    pub(super) fn record(&self, result: Result<(), Failure>) {
        self.streak.lock().end(result, time::now());
        self.finished.notify_waiters();
        self.station.wake.notify_one();
    }

    pub fn is_stalled(&self) -> bool {
        time::now() - self.heartbeat.load(Relaxed) > 20 * SECOND
    }
}

impl Deref for Editing<'_> {
    type Target = Agenda;

    fn deref(&self) -> &Agenda {
        &self.agenda
    }
}

impl DerefMut for Editing<'_> {
    fn deref_mut(&mut self) -> &mut Agenda {
        &mut self.agenda
    }
}

impl Drop for Editing<'_> {
    fn drop(&mut self) {
        self.keeper.wake.notify_one();
        if self.agenda.urgency().is_some() {
            self.keeper.station.wake.notify_one();
        }
    }
}
