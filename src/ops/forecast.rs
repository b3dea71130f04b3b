//! The arithmetic behind `plan` and `check`: what a rule will cost, from a sample of its real rows.

use std::sync::Arc;

use anyhow::Result;
use hashbrown::HashMap;
use jiff::Timestamp;
use serde::Serialize;

use super::demand::Demand;
use super::footprint::memory;
use crate::calendar::Window;
use crate::config::{ListSource, Rule};
use crate::engine::World;
use crate::key::Id;
use crate::refresh::{Reader, Verdict};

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
        let (limits, sample) = (
            self.world.sources[&rule.cache.source].limits,
            self.samples.get(rule.name.as_str()).cloned().unwrap_or_default(),
        );
        let (keys, is_hot) = (self.keys(rule) as f64, matches!(rule.list, ListSource::Hot(_)));
        let opens = window.from.filter(|&from| from > now);
        let (frequency, listed_rate) =
            (self.frequency(rule), self.source_rate(&rule.cache.source, opens.unwrap_or(now)));
        // A cold key is read to fill it and to confirm it, and with `:now` once more to stage it.
        let is_staged = opens.is_some() && rule.cache.is_timed() && rule.calendar.lead > 0;
        let cold_share = if opens.is_some() || sample.size == 0 { 1.0 } else { sample.absent_share };
        let demand = Demand {
            rule,
            keys,
            reads_each: 1.0 + cold_share + f64::from(u8::from(is_staged)),
            frequency,
            others: if is_hot { listed_rate } else { (listed_rate - keys * frequency).max(0.0) },
            listed_rate,
            limits,
            latency: sample.batch_seconds.max(0.001),
        };
        let shortfalls = [demand.steady_shortfall(), opens.and_then(|_| demand.lead_shortfall())];
        Load {
            own_rate: demand.own_rate(),
            source_rate: demand.others + demand.own_rate(),
            budget: limits.rate,
            warm_up_seconds: demand.warm_up_seconds(),
            reread_seconds: keys / demand.pace(),
            shortfalls: shortfalls.into_iter().flatten().filter(|_| !is_hot).collect(),
        }
    }
}
