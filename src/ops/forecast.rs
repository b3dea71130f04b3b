//! The arithmetic behind `plan` and `check`: what a rule will cost, from a sample of its real rows.

use std::sync::Arc;

use anyhow::Result;
use hashbrown::HashMap;
use jiff::Timestamp;
use serde::Serialize;

use super::text::{count, number, rate};
use crate::cache::Kind;
use crate::calendar::Window;
use crate::config::{ListSource, Rule};
use crate::engine::World;
use crate::key::Id;
use crate::refresh::{Reader, Verdict};
use crate::time::{self, Millis};
use crate::value::elements;

/// What a sample of a rule's ids showed.
#[derive(Debug, Clone, Default, Serialize)]
pub struct Sample {
    pub size: usize,
    pub missing_share: f64,
    pub absent_share: f64,
    pub foreign: usize,
    pub live: usize,
    /// Redis's memory for one key, its overhead and copies included.
    pub bytes_per_key: f64,
    pub largest: Vec<(String, usize)>,
    pub failures: Vec<(String, String)>,
    /// How long a full batch takes.
    pub batch_seconds: f64,
}

pub struct Forecast<'a> {
    world: &'a World,
    pub samples: HashMap<&'a str, Sample>,
}

#[derive(Debug, Clone, Serialize)]
pub struct Load {
    /// Ids each second, for this rule alone and for its whole source.
    pub own_rate: f64,
    pub source_rate: f64,
    pub budget: usize,
    /// None if the budget leaves nothing for it.
    pub warm_up_seconds: Option<f64>,
    pub reread_seconds: f64,
    /// The arithmetic of what cannot work, with the rate that would do.
    pub shortfalls: Vec<String>,
}

impl<'a> Forecast<'a> {
    /// Reads up to `size` ids of each rule, but no more than two seconds of its budget.
    pub async fn sample(world: &'a World, rules: &'a [Arc<Rule>], size: usize) -> Result<Self> {
        let mut samples = HashMap::new();
        for rule in rules {
            let (Some(keeper), Some(list)) = (world.keepers.get(&rule.cache.name), world.lists.get(&rule.name)) else {
                continue;
            };
            let (supply, now) = (&world.sources[&rule.cache.source], Timestamp::now());
            if supply.station.is_paused() {
                continue;
            }
            let ids: Vec<Id> = list.ids.sample(size.min(2 * supply.limits.rate)).map(Id::from).collect();
            let instant = rule.calendar.opening_or(now);
            let overhead = keeper.redis.info().await.unwrap_or_default().key_overhead();
            let before = supply.station.traffic();
            let findings = keeper.inspect(&mut Reader::on(&supply.station, supply.source.clone()), &ids, instant).await;
            let (findings, after) = (
                findings.map_err(|failure| anyhow::anyhow!("rule {}: {failure}", rule.name))?,
                supply.station.traffic(),
            );
            let (mut sample, each) = (Sample { size: ids.len(), ..Sample::default() }, 1.0 / ids.len().max(1) as f64);
            sample.batch_seconds = (after.total_latency - before.total_latency) as f64
                / 1000.0
                / (after.queries - before.queries).max(1) as f64;
            for (id, finding) in ids.iter().zip(findings) {
                let key = keeper.cache.key.render(id);
                match finding.verdict {
                    Verdict::Failed(reason) => {
                        sample.failures.push((key, reason));
                        continue;
                    }
                    Verdict::Absent => sample.absent_share += each,
                    verdict => {
                        (sample.live, sample.foreign) =
                            (sample.live + 1, sample.foreign + usize::from(matches!(verdict, Verdict::Foreign(..))))
                    }
                }
                sample.missing_share += if finding.row.is_some() { 0.0 } else { each };
                if let Some(value) = finding.value {
                    sample.bytes_per_key += each
                        * ((overhead + memory(&key, &value, keeper.kind())) * (1 + usize::from(keeper.cache.copies)))
                            as f64;
                    sample.largest.push((key, value.len()));
                }
            }
            sample.largest.sort_by_key(|(_, bytes)| std::cmp::Reverse(*bytes));
            sample.largest.truncate(3);
            samples.insert(rule.name.as_str(), sample);
        }
        Ok(Self { world, samples })
    }

    pub fn keys(&self, rule: &Rule) -> usize {
        if let ListSource::Hot(hot) = rule.list {
            hot.top
        } else {
            self.world.lists.get(&rule.name).map_or(0, |list| list.ids.len())
        }
    }

    /// Reads each second for one of a rule's keys.
    fn frequency(&self, rule: &Rule) -> f64 {
        let missing = self.samples.get(rule.name.as_str()).map_or(0.0, |sample| sample.missing_share);
        let each = |is_marker| 1000.0 / rule.cache.timing.period(is_marker, rule.refresh) as f64;
        (1.0 - missing) * each(false) + missing * each(true)
    }

    /// The steady reads of a source's listed keys at `at`. A key under several rules counts once.
    fn source_rate(&self, source: &str, at: Timestamp) -> f64 {
        let mut total = 0.0;
        for cache in self.world.plan.caches.values().filter(|cache| cache.source == source) {
            let active = self.world.plan.rules_of(&cache.name).filter(|rule| rule.calendar.phase(at).is_active());
            let mut lists: Vec<_> = active
                .filter_map(|rule| Some((self.frequency(rule), &self.world.lists.get(&rule.name)?.ids)))
                .collect();
            lists.sort_by(|a, b| b.0.total_cmp(&a.0));
            let mut seen = hashbrown::HashSet::new();
            for (frequency, ids) in &lists {
                total += frequency
                    * if lists.len() == 1 { ids.len() } else { ids.iter().filter(|id| seen.insert(*id)).count() }
                        as f64;
            }
        }
        total
    }

    pub fn load(&self, rule: &Rule, window: Window, now: Timestamp) -> Load {
        let (source, timing) = (&rule.cache.source, rule.cache.timing);
        let (limits, sample) =
            (self.world.sources[source].limits, self.samples.get(rule.name.as_str()).cloned().unwrap_or_default());
        let (keys, budget, is_hot) =
            (self.keys(rule) as f64, limits.rate as f64, matches!(rule.list, ListSource::Hot(_)));
        let opens = window.from.filter(|&from| from > now);
        let own_rate = keys * self.frequency(rule);
        let listed_rate = self.source_rate(source, opens.unwrap_or(now));
        let others = if is_hot { listed_rate } else { (listed_rate - own_rate).max(0.0) };
        // The workers may be the limit, and an id stays in the ledger for as long as its query runs.
        let (batch, latency) = (limits.batch as f64, sample.batch_seconds.max(0.001));
        let by_workers = limits.workers as f64 * batch / latency;
        let pace = budget.min((budget + batch) / (1.0 + latency)).min(by_workers);

        // A cold key is read to fill it and to confirm it, and with `:now` once more to stage it.
        let is_staged = opens.is_some() && rule.cache.is_timed() && rule.calendar.lead > 0;
        let reads_each = 1.0
            + if opens.is_some() || sample.size == 0 { 1.0 } else { sample.absent_share }
            + f64::from(u8::from(is_staged));
        // After one period the keys that were filled first need renewing, which slows the rest.
        let (reads, period, renewing) =
            (keys * reads_each, timing.period(false, rule.refresh) as f64 / 1000.0, 0.75 * own_rate);
        let spare = pace - others;
        let warm_up_seconds = match reads / spare {
            _ if spare <= 0.0 => None,
            seconds if seconds <= period => Some(seconds),
            _ => (spare > own_rate).then(|| (reads - renewing * period) / (spare - renewing)),
        };

        let mut shortfalls = Vec::new();
        let remedy = |needed: f64| {
            let workers = (needed * 1.1 * latency / batch).ceil();
            let workers = if needed > by_workers {
                format!(" and workers = {workers}, since a query takes {}", time::human((latency * 1000.0) as Millis))
            } else {
                String::new()
            };
            format!(
                "Set rate = {}{workers} for source {source}",
                (needed * (1.0 + latency).max(1.1)).max(budget).ceil()
            )
        };
        if listed_rate > pace && !is_hot {
            let others = if others >= 0.5 { format!(", and other rules need {}", rate(others)) } else { String::new() };
            let every = time::human((1000.0 / self.frequency(rule)) as Millis);
            shortfalls.push(format!(
                "rule {}: {} read every {every} need {}{others}, but source {source} gives {}. {}, or lengthen ttl",
                rule.name,
                count(keys as u64, "key"),
                rate(own_rate),
                rate(pace),
                remedy(listed_rate)
            ));
        }
        let lead = rule.calendar.lead as f64 / 1000.0;
        if opens.is_some() && lead > 0.0 && !is_hot && warm_up_seconds.is_none_or(|seconds| seconds > lead) {
            let needed = (others + (reads + renewing * (lead - period).max(0.0)) / lead).max(listed_rate);
            let takes = warm_up_seconds
                .map_or("never end".into(), |seconds| format!("take {}", time::human((seconds * 1000.0) as Millis)));
            shortfalls.push(format!(
                "rule {}: {} × {reads_each} reads = {} reads, which at {} to spare {takes}, but lead is {}. {}, or lengthen lead",
                rule.name, count(keys as u64, "key"), number(reads as u64), rate(spare.max(0.0)), time::human(rule.calendar.lead), remedy(needed)
            ));
        }
        Load {
            own_rate,
            source_rate: others + own_rate,
            budget: limits.rate,
            warm_up_seconds,
            reread_seconds: keys / pace,
            shortfalls,
        }
    }
}

/// Redis's memory for a key's name and value, by jemalloc's size classes.
fn memory(key: &str, value: &[u8], kind: Kind) -> usize {
    let allocation =
        |bytes: usize| bytes.next_multiple_of((bytes.next_power_of_two() / 8).max(if bytes <= 64 { 8 } else { 16 }));
    let (elements, longest, bytes) = match kind {
        Kind::String => (0, 0, value.len()),
        _ => elements::unpack(value).fold((0, 0, 0), |(count, longest, bytes), element| {
            (count + 1, element.len().max(longest), bytes + element.len())
        }),
    };
    // Small collections are packed into one allocation, and the others take several for each element.
    let stored = match kind {
        Kind::String if bytes <= 44 => allocation(bytes + 4),
        Kind::String => allocation(bytes + 6),
        Kind::List => allocation(bytes + 3 * elements + 7) + 88,
        _ if elements <= 256 && longest <= 64 => allocation(bytes + 2 * elements + 7),
        _ => bytes + elements * if kind == Kind::Zset { 48 } else { 32 } + 200,
    };
    allocation(key.len() + 4) + stored
}
