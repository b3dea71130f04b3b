//! Finds dips in the application's hit ratio.

use jiff::Timestamp;

use crate::cache::Info;
use crate::engine::Dip;

/// Fewer lookups than this in a second give no ratio worth judging.
const FEWEST_LOOKUPS: u64 = 20;
const DEPTH: f64 = 0.05;

/// What the application did between two readings of INFO.
#[derive(Debug, Clone, Copy, Default)]
pub struct Interval {
    pub hits: u64,
    pub misses: u64,
    pub expired: u64,
    pub evicted: u64,
    /// keepwarm's lookups are taken out, but a batch under way can fall on either side of a reading.
    pub own_misses: u64,
}

impl Interval {
    /// None after a restart or a failover, when the counters start again.
    pub fn between(before: &Info, after: &Info) -> Option<Self> {
        let (own_hits, own_misses) = (after.own_hits - before.own_hits, after.own_misses - before.own_misses);
        Some(Self {
            hits: after.hits.checked_sub(before.hits)?.saturating_sub(own_hits),
            misses: after.misses.checked_sub(before.misses)?.saturating_sub(own_misses),
            expired: after.expired.checked_sub(before.expired)?,
            evicted: after.evicted.checked_sub(before.evicted)?,
            own_misses,
        })
    }

    pub fn hit_ratio(&self) -> Option<f64> {
        let lookups = self.hits + self.misses;
        (lookups >= FEWEST_LOOKUPS && self.own_misses < FEWEST_LOOKUPS.max(4 * lookups))
            .then(|| self.hits as f64 / lookups as f64)
    }
}

#[derive(Default)]
pub struct Detector {
    usual: Option<f64>,
    current: Option<Dip>,
}

impl Detector {
    /// Takes one second. During a dip, returns it as it stands. `gone` gives the keys that have just expired or been
    /// removed.
    pub fn second(&mut self, interval: Interval, at: Timestamp, gone: impl FnOnce() -> Vec<String>) -> Option<&Dip> {
        let Some(ratio) = interval.hit_ratio() else {
            self.current = None;
            return None;
        };
        let usual = *self.usual.get_or_insert(ratio);
        // Chance moves a ratio of few lookups further.
        let noise = 3.0 * (usual * (1.0 - usual) / (interval.hits + interval.misses) as f64).sqrt();
        let is_low = ratio < usual - DEPTH - noise;
        // A fall that lasts becomes the usual ratio.
        self.usual = Some(usual + (ratio - usual) * if is_low { 0.01 } else { 0.1 });
        if !is_low {
            self.current = None;
            return None;
        }
        let dip = self.current.get_or_insert(Dip {
            at,
            seconds: 0,
            usual_ratio: usual,
            lowest_ratio: ratio,
            expired_keys: 0,
            evicted_keys: 0,
            keys: Vec::new(),
        });
        dip.seconds += 1;
        dip.lowest_ratio = dip.lowest_ratio.min(ratio);
        dip.expired_keys += interval.expired;
        dip.evicted_keys += interval.evicted;
        for key in gone() {
            if dip.keys.len() < 20 && !dip.keys.contains(&key) {
                dip.keys.push(key);
            }
        }
        Some(dip)
    }
}
