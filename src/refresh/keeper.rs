//! One cache at run time: its agenda and guard, and the Redis and source that it works between.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::Station;
use super::bloom::Bloom;
use super::guard::{Guard, MarkerCap};
use crate::cache::{CacheError, Kind, Observation, Redis};
use crate::config::Cache;
use crate::key::{Id, KeySpace};
use crate::scheduler::Agenda;
use crate::source::{Shape, SourceError};
use crate::time::{self, Millis, SECOND};
use crate::value::Encoder;

/// About the most value bytes in one batch, so that large values do not multiply memory.
const BATCH_BYTES: usize = 1 << 20;

/// Why a whole batch was put back.
#[derive(Debug, Clone, thiserror::Error)]
pub enum Failure {
    #[error("the source failed: {0}")]
    Source(#[from] SourceError),
    #[error("Redis failed: {0}")]
    Redis(#[from] CacheError),
    #[error("the source is a replica that is {}", if *.0 > time::DAY { "not replicating".into() } else { format!("{} behind", time::human(*.0)) })]
    Lagging(Millis),
    #[error("the cache is held")]
    Held,
    #[error("the source is paused, so it is not read")]
    Paused,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Counter {
    Filled,
    Extended,
    Replaced,
    Deleted,
    /// Extended without a read.
    Rescued,
    Switched,
    /// Stopped by its fence.
    Fenced,
    /// Refused by a full Redis.
    Refused,
}

impl Counter {
    pub const ALL: [(Self, &str); 8] = [
        (Self::Filled, "filled"),
        (Self::Extended, "extended"),
        (Self::Replaced, "replaced"),
        (Self::Deleted, "deleted"),
        (Self::Rescued, "rescued"),
        (Self::Switched, "switched"),
        (Self::Fenced, "fenced"),
        (Self::Refused, "refused"),
    ];
}

#[derive(Default)]
struct Setbacks {
    last: Option<Failure>,
    in_a_row: u32,
    resume_at: Millis,
    is_probing: bool,
    /// A batch has ended, so the size of values is known.
    has_run: bool,
}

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
    setbacks: Mutex<Setbacks>,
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
        let (finished, setbacks, sample, counters) = Default::default();
        Arc::new(Self {
            space: KeySpace { template: cache.key.clone(), kinds: shape.id_kinds() },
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
            setbacks,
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
        self.setbacks.lock().last.clone()
    }

    /// Whether it should get one batch at a time: it is failing or held, or its values may turn out to be large.
    pub(super) fn needs_probing(&self) -> bool {
        let setbacks = self.setbacks.lock();
        setbacks.last.is_some() || !setbacks.has_run
    }

    pub(super) fn failures_in_a_row(&self) -> u32 {
        self.setbacks.lock().in_a_row
    }

    pub(super) fn resume_at(&self) -> Millis {
        self.setbacks.lock().resume_at
    }

    /// Starts no batch before `at`, unless the one under way ends sooner.
    pub(super) fn rest_until(&self, at: Millis) {
        let mut setbacks = self.setbacks.lock();
        (setbacks.resume_at, setbacks.is_probing) = (at, true);
    }

    /// Lets the next batch start at once, as after `accept`.
    pub fn retry_now(&self) {
        *self.setbacks.lock() = Setbacks::default();
        self.station.wake.notify_one();
    }

    pub(super) fn record(&self, result: Result<(), Failure>) {
        let (mut setbacks, now) = (self.setbacks.lock(), time::now());
        *setbacks = match result {
            Ok(()) => Setbacks { has_run: true, ..Setbacks::default() },
            // Batches that were under way together fail together, and count once.
            Err(failure) if now < setbacks.resume_at && !setbacks.is_probing => {
                Setbacks { last: Some(failure), ..*setbacks }
            }
            Err(failure) => {
                let rest = if matches!(failure, Failure::Held) {
                    SECOND
                } else {
                    (50 << setbacks.in_a_row.min(5)).min(SECOND)
                };
                Setbacks {
                    last: Some(failure),
                    in_a_row: setbacks.in_a_row + 1,
                    resume_at: now + rest,
                    is_probing: false,
                    has_run: true,
                }
            }
        };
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
