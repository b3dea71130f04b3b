//! Which of one cache's ids are hot.
//!
//! Each id has two decaying counts. The slow one ranks keys that are steadily read, which a thin sample can tell apart
//! only over time. The fast one lets a key that suddenly turns hot overtake them, once it has more samples than chance
//! would give. When the table is full its colder half is dropped, so a stream of distinct keys cannot grow it.

use hashbrown::HashMap;
use serde::{Deserialize, Serialize};

use crate::config::Hot;
use crate::key::Id;
use crate::time::{Millis, SECOND};

const FAST_HALF_LIFE: f32 = 2.0;
/// Samples that the fast count disbelieves.
const CHANCE: f32 = 4.0;
/// With this many samples for each kept key the ranking is known well enough, so older ones count half even before
/// `half_life` has passed.
const ENOUGH_SAMPLES: f32 = 12.0;
/// A challenger must beat a kept key by this factor, so that keys near the cut do not flap.
const HYSTERESIS: f32 = 1.25;
/// A key whose slow count has decayed to this share of one sample has cooled.
const COLD: f32 = 0.1;

#[derive(Clone, Copy, Default)]
struct Score {
    slow: f32,
    fast: f32,
    /// The accesses that one sample stands for.
    unit: f32,
    is_hot: bool,
}

pub struct Heat {
    pub settings: Hot,
    scores: HashMap<Id, Score>,
    /// The seconds that each count covers, decayed as it is.
    slow_window: f32,
    fast_window: f32,
    /// Since the last tick.
    samples: f32,
    /// Hottest first, with accesses each second.
    hot: Vec<(Id, f32)>,
}

/// The hot set across a restart.
#[derive(Serialize, Deserialize)]
pub struct SavedHeat {
    window: f32,
    /// Each id, its slow count and its unit.
    hot: Vec<(Id, f32, f32)>,
}

impl Heat {
    pub fn new(settings: Hot) -> Self {
        Self { settings, scores: HashMap::new(), slow_window: 0.0, fast_window: 0.0, samples: 0.0, hot: Vec::new() }
    }

    pub fn hot(&self) -> &[(Id, f32)] {
        &self.hot
    }

    #[cfg(test)]
    pub fn tracked(&self) -> usize {
        self.scores.len()
    }

    pub fn add(&mut self, id: Id, samples: f32, unit: f32) {
        if self.scores.len() >= 4 * self.settings.top + 50_000 {
            self.drop_colder_half();
        }
        let score = self.scores.entry(id).or_default();
        *score =
            Score { slow: score.slow + samples * unit, fast: score.fast + samples * unit, unit, is_hot: score.is_hot };
        // A line that reports many accesses at once is not that many independent samples.
        self.samples += samples.min(1.0);
    }

    fn drop_colder_half(&mut self) {
        let mut counts: Vec<f32> = self.scores.values().map(|score| score.slow).collect();
        let half = counts.len() / 2;
        let median = *counts.select_nth_unstable_by(half, f32::total_cmp).1;
        self.scores.retain(|_, score| score.slow > median || score.is_hot);
    }

    /// Chooses the hot set anew, `elapsed` after the last time, and says whether its members changed.
    pub fn tick(&mut self, elapsed: Millis) -> bool {
        let seconds = elapsed.max(1) as f32 / SECOND as f32;
        (self.slow_window, self.fast_window) = (self.slow_window + seconds, self.fast_window + seconds);
        let mut ranked: Vec<(f32, f32, &Id)> = Vec::new();
        for (id, score) in &self.scores {
            let rate = (score.slow / self.slow_window).max((score.fast - CHANCE * score.unit) / self.fast_window / 2.0);
            let standing = rate * if score.is_hot { HYSTERESIS } else { 1.0 };
            ranked.extend(
                (standing >= self.settings.min_rate as f32 && score.slow >= COLD * score.unit)
                    .then_some((standing, rate, id)),
            );
        }
        if ranked.len() > self.settings.top {
            ranked.select_nth_unstable_by(self.settings.top, |a, b| b.0.total_cmp(&a.0));
            ranked.truncate(self.settings.top);
        }
        ranked.sort_unstable_by(|a, b| b.1.total_cmp(&a.1).then_with(|| a.2.cmp(b.2)));
        let has_changed = ranked.len() != self.hot.len() || ranked.iter().any(|(.., id)| !self.scores[*id].is_hot);
        self.hot = ranked.into_iter().map(|(_, rate, id)| (id.clone(), rate)).collect();

        let by_samples = (std::mem::take(&mut self.samples) / (ENOUGH_SAMPLES * self.settings.top as f32))
            .min(seconds / (5.0 * FAST_HALF_LIFE));
        let slow = 0.5f32.powf(by_samples.max(elapsed as f32 / self.settings.half_life as f32));
        let fast = 0.5f32.powf(seconds / FAST_HALF_LIFE);
        (self.slow_window, self.fast_window) = (self.slow_window * slow, self.fast_window * fast);
        self.scores.retain(|_, score| {
            *score = Score { slow: score.slow * slow, fast: score.fast * fast, unit: score.unit, is_hot: false };
            score.slow >= COLD * score.unit
        });
        for (id, _) in &self.hot {
            self.scores.get_mut(id).into_iter().for_each(|score| score.is_hot = true);
        }
        has_changed
    }

    pub fn save(&self) -> SavedHeat {
        let saved = |(id, _): &(Id, f32)| self.scores.get(id).map(|score| (id.clone(), score.slow, score.unit));
        SavedHeat { window: self.slow_window, hot: self.hot.iter().filter_map(saved).collect() }
    }

    /// `is_valid` drops ids that the cache's key no longer allows.
    pub fn restore(&mut self, saved: SavedHeat, is_valid: impl Fn(&str) -> bool) {
        self.slow_window = saved.window;
        let score = |(id, slow, unit)| (id, Score { slow, fast: 0.0, unit, is_hot: true });
        self.scores.extend(saved.hot.into_iter().filter(|(id, ..)| is_valid(id)).map(score));
        self.tick(0);
    }
}
