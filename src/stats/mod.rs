//! Sampled accesses to hot ids, in bounded memory. The keys in a sample are untrusted text.

mod follow;
mod heat;

use regex::Regex;
use serde::Serialize;

use crate::config::Hot;
use crate::key::{Id, KeySpace, Template};
pub use follow::Follower;
pub use heat::{Heat, SavedHeat};

/// No real count for one key in one line comes near this.
const LARGEST_COUNT: f64 = 1e12;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct Received {
    pub accepted: u64,
    /// Not a key of any cache.
    pub unmatched: u64,
    /// Meant for a cache, but with an impossible id or count.
    pub malformed: u64,
}

impl Received {
    pub fn since(self, before: Self) -> Self {
        Self {
            accepted: self.accepted - before.accepted,
            unmatched: self.unmatched - before.unmatched,
            malformed: self.malformed - before.malformed,
        }
    }
}

/// Picks a key out of a line of a log.
#[derive(Clone)]
pub struct Pattern {
    pub regex: Regex,
    pub key: Option<Template>,
}

pub struct Meter {
    pub cache: String,
    pub space: KeySpace,
    pub has_copies: bool,
    pub heat: Heat,
}

/// Sorts samples by cache.
#[derive(Default)]
pub struct Intake {
    /// The most specific template first.
    pub meters: Vec<Meter>,
    pub received: Received,
}

impl Intake {
    /// Replaces the caches. One whose keys are the same keeps its counts.
    pub fn set_caches(&mut self, caches: impl Iterator<Item = (String, KeySpace, bool, Hot)>) {
        let mut old = std::mem::take(&mut self.meters);
        for (cache, space, has_copies, hot) in caches {
            let kept = old.extract_if(.., |meter| meter.cache == cache && meter.space == space).next();
            let mut heat = kept.map_or_else(|| Heat::new(hot), |meter| meter.heat);
            heat.settings = hot;
            self.meters.push(Meter { cache, space, has_copies, heat });
        }
        self.meters.sort_by_key(|meter| std::cmp::Reverse(meter.space.template.specificity()));
    }

    /// A cache's hottest ids, at most `most` of them, with their accesses each second.
    pub fn hot(&mut self, cache: &str, most: usize) -> Vec<(Id, f32)> {
        self.heat(cache).iter().flat_map(|heat| heat.hot()).take(most).cloned().collect()
    }

    pub fn heat(&mut self, cache: &str) -> Option<&mut Heat> {
        self.meters.iter_mut().find(|meter| meter.cache == cache).map(|meter| &mut meter.heat)
    }

    fn find(&self, key: &str) -> Option<(usize, Id)> {
        self.meters.iter().enumerate().find_map(|(index, meter)| {
            let original =
                meter.has_copies.then(|| key.rsplit_once('#')).flatten().filter(|(_, copy)| copy.parse::<u8>().is_ok());
            Some((index, meter.space.id_of(original.map_or(key, |(key, _)| key))?))
        })
    }

    /// Counts `count` sampled accesses to `key`.
    pub fn record(&mut self, key: &str, count: f64, sample_rate: f64) {
        self.record_found(self.find(key), key, count, sample_rate);
    }

    fn record_found(&mut self, found: Option<(usize, Id)>, key: &str, count: f64, sample_rate: f64) {
        match found {
            Some((index, id)) if (0.0..=LARGEST_COUNT).contains(&count) => {
                self.meters[index].heat.add(id, count as f32, (1.0 / sample_rate) as f32);
                self.received.accepted += 1;
            }
            _ if self.meters.iter().any(|meter| key.starts_with(meter.space.template.prefix())) => {
                self.received.malformed += 1
            }
            _ => self.received.unmatched += 1,
        }
    }

    /// Counts lines of `key` or `key,count`, or whatever `pattern` picks from each.
    pub fn record_lines(&mut self, bytes: &[u8], pattern: Option<&Pattern>, sample_rate: f64) {
        for line in String::from_utf8_lossy(bytes)
            .lines()
            .map(|line| line.trim().trim_start_matches('\u{feff}'))
            .filter(|line| !line.is_empty())
        {
            match pattern.map(|pattern| pattern.key_in(line)) {
                None if line.contains(char::REPLACEMENT_CHARACTER) => self.received.malformed += 1,
                None => self.record_line(line, sample_rate),
                Some(Some(key)) if key.contains(char::REPLACEMENT_CHARACTER) => self.received.malformed += 1,
                Some(Some(key)) => self.record(&key, 1.0, sample_rate),
                Some(None) => self.received.unmatched += 1,
            }
        }
    }

    fn record_line(&mut self, line: &str, sample_rate: f64) {
        fn unquoted(text: &str) -> &str {
            let text = text.trim();
            text.strip_prefix('"').and_then(|text| text.strip_suffix('"')).unwrap_or(text)
        }
        // A key may itself contain a comma, so the line is a key and a count only if that reading fits.
        let counted = line.bytes().rposition(|byte| b",;\t".contains(&byte)).and_then(|at| {
            let count = unquoted(&line[at + 1..]);
            let count = if count.is_empty() { 1.0 } else { count.parse().ok()? };
            Some((self.find(unquoted(&line[..at]))?, count))
        });
        match counted {
            Some((found, count)) => self.record_found(Some(found), line, count, sample_rate),
            None => self.record(unquoted(line), 1.0, sample_rate),
        }
    }
}

impl Pattern {
    fn key_in(&self, line: &str) -> Option<String> {
        let groups = self.regex.captures(line)?;
        let Some(template) = &self.key else {
            return Some(groups.name("key").or_else(|| groups.get(1))?.as_str().to_owned());
        };
        let mut key = String::new();
        template.expand(&mut key, |key, index| {
            key.push_str(groups.name(&template.names()[index]).map_or("", |group| group.as_str()))
        });
        Some(key)
    }
}

#[cfg(test)]
mod tests;
