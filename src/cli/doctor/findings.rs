//! What a survey of Redis shows, and what in it is a risk.

use std::fmt;

use serde::Serialize;

use super::Key;
use crate::cache::Info;
use crate::ops::text::{self, bytes, count, number, percent};
use crate::time::{self, Millis, SECOND};

const STEPS: usize = 20;
const BIG_BYTES: u64 = 100 << 10;
/// A cliff is so many keys, and such a share of their pattern, expiring within a fiftieth of its longest TTL.
const CLIFF: (usize, f64) = (50, 0.3);

#[derive(Serialize)]
pub struct Pattern {
    pub template: String,
    /// Estimated, if the survey did not see every key.
    pub keys: u64,
    pub kind: String,
    pub format: String,
    pub longest_ttl_ms: Option<Millis>,
    without_ttl: u64,
    average_bytes: Option<u64>,
    /// How many keys expire in each twentieth of the longest TTL.
    expiries: [u64; STEPS],
    cliff: Option<Cliff>,
    /// A `[cache]` table to start from.
    pub suggestion: Option<String>,
}

#[derive(Serialize)]
struct Cliff {
    keys: u64,
    in_ms: Millis,
    within_ms: Millis,
}

impl Pattern {
    /// Each surveyed key stands for `scale` keys.
    pub fn of(template: &str, members: &[&Key], scale: f64) -> Self {
        let scaled = |keys: usize| (keys as f64 * scale).round() as u64;
        let mut ttls: Vec<Millis> = members.iter().filter_map(|key| key.expires_in).collect();
        ttls.sort_unstable();
        let (longest, mut expiries) = (ttls.last().copied().unwrap_or(0), [0; STEPS]);
        ttls.iter()
            .for_each(|&ttl| expiries[(i128::from(ttl) * STEPS as i128 / i128::from(longest + 1)) as usize] += 1);
        let within_ms = (longest / 50).max(SECOND);
        let crowds = ttls
            .iter()
            .enumerate()
            .map(|(first, &ttl)| (ttls.partition_point(|&other| other <= ttl + within_ms) - first, ttl));
        let cliff = crowds.max().filter(|&(keys, _)| {
            keys >= CLIFF.0 && keys as f64 >= CLIFF.1 * ttls.len() as f64 && longest >= 5 * SECOND
        });
        let mut kinds: Vec<&str> = members.iter().map(|key| key.kind.as_str()).collect();
        kinds.sort_unstable();
        let kind = kinds.chunk_by(|a, b| a == b).max_by_key(|same| same.len()).map_or("", |same| same[0]);
        Self {
            template: template.to_owned(),
            keys: scaled(members.len()),
            kind: kind.to_owned(),
            format: kind.to_owned(),
            longest_ttl_ms: ttls.last().copied(),
            without_ttl: scaled(members.len() - ttls.len()),
            average_bytes: members
                .iter()
                .map(|key| key.bytes)
                .sum::<Option<u64>>()
                .map(|sum| sum / members.len() as u64),
            expiries: expiries.map(scaled),
            cliff: cliff.map(|(keys, in_ms)| Cliff { keys: scaled(keys), in_ms, within_ms }),
            suggestion: None,
        }
    }
}

#[derive(Serialize)]
pub struct Diagnosis {
    redis: Option<Info>,
    surveyed: usize,
    patterns: Vec<Pattern>,
    other_patterns: usize,
    findings: Vec<Finding>,
}

#[derive(Serialize)]
struct Finding {
    /// `cliff`, `no-ttl`, `big-values`, `evictions` or `hit-ratio`.
    kind: &'static str,
    message: String,
}

impl Diagnosis {
    /// `traffic` is INFO before and after a short watch.
    pub fn new(traffic: Option<(Info, Info)>, keys: &[Key], mut patterns: Vec<Pattern>, shown: usize) -> Self {
        let mut findings = Vec::new();
        let mut flag = |kind, message| findings.push(Finding { kind, message });
        for Pattern { template, cliff, without_ttl, .. } in patterns.iter().take(shown) {
            if let Some(Cliff { keys, in_ms, within_ms }) = cliff {
                let (within, at) = (time::human(*within_ms), time::human(*in_ms));
                flag(
                    "cliff",
                    format!(
                        "{} of {template} expire within {within} of each other, in {at}. Their readers will all reach the database at once",
                        count(*keys, "key")
                    ),
                );
            }
            if *without_ttl > 0 {
                flag(
                    "no-ttl",
                    format!(
                        "{template} has {} with no TTL. If they are copies, a missed invalidation lasts for ever",
                        count(*without_ttl, "key")
                    ),
                );
            }
        }
        let big = || keys.iter().filter(|key| key.bytes >= Some(BIG_BYTES));
        if let Some(largest) = big().max_by_key(|key| key.bytes) {
            let size = bytes(largest.bytes.unwrap_or(0));
            flag(
                "big-values",
                format!(
                    "{} over {}, such as {} ({size}). Each read or delete of one delays every other client",
                    count(big().count(), "surveyed key"),
                    bytes(BIG_BYTES),
                    largest.name
                ),
            );
        }
        if let Some((before, after)) = &traffic {
            if after.evicted > 0 {
                let lately = number(after.evicted.saturating_sub(before.evicted));
                flag(
                    "evictions",
                    format!(
                        "Redis has evicted {} under {}, {lately} of them just now. Raise maxmemory before keeping more keys",
                        count(after.evicted, "key"),
                        after.policy
                    ),
                );
            }
            let ratio = |hits: u64, misses: u64| (hits + misses >= 100).then(|| hits as f64 / (hits + misses) as f64);
            let now = ratio(after.hits.saturating_sub(before.hits), after.misses.saturating_sub(before.misses));
            if let Some((usual, now)) =
                ratio(before.hits, before.misses).zip(now).filter(|(usual, now)| *now < usual - 0.05)
            {
                flag(
                    "hit-ratio",
                    format!(
                        "the hit ratio is falling: {} now, against {} since Redis started",
                        percent(now),
                        percent(usual)
                    ),
                );
            }
        }
        let other_patterns = patterns.drain(shown.min(patterns.len())..).count();
        Self { redis: traffic.map(|(_, after)| after), surveyed: keys.len(), patterns, other_patterns, findings }
    }
}

fn sparkline(counts: &[u64]) -> String {
    let tallest = counts.iter().copied().max().unwrap_or(0).max(1);
    counts
        .iter()
        .map(|count| ['·', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'][(count * 8).div_ceil(tallest) as usize])
        .collect()
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(info) = &self.redis {
            let ratio = if info.hits + info.misses == 0 {
                String::new()
            } else {
                format!(", hit ratio {}", percent(info.hits as f64 / (info.hits + info.misses) as f64))
            };
            write!(f, "{}: {}, {} used{ratio}. ", info.server, count(info.keys, "key"), bytes(info.used_memory))?;
        }
        writeln!(f, "Surveyed {}.\n", count(self.surveyed, "key"))?;
        if self.patterns.is_empty() {
            match self.redis.iter().flat_map(|info| &info.databases).next() {
                Some(number) => {
                    writeln!(f, "This database is empty, but number {number} has keys. End the URL with /{number}.")
                }
                None => writeln!(f, "Redis holds no keys."),
            }?;
        } else {
            let row = |pattern: &Pattern| {
                let expiries = pattern.longest_ttl_ms.map_or("never".into(), |longest| {
                    format!("now {} {}", sparkline(&pattern.expiries), time::human(longest))
                });
                vec![
                    pattern.template.clone(),
                    number(pattern.keys),
                    pattern.average_bytes.map(bytes).unwrap_or_default(),
                    pattern.format.clone(),
                    expiries,
                ]
            };
            text::table(
                f,
                &["pattern", ">keys", ">size", "format", "when they expire"],
                self.patterns.iter().map(row),
            )?;
        }
        if self.other_patterns > 0 {
            writeln!(f, "and {}.", count(self.other_patterns, "smaller pattern"))?;
        }
        writeln!(
            f,
            "{}",
            if self.findings.is_empty() && !self.patterns.is_empty() { "\nNo risks were found." } else { "" }
        )?;
        self.findings
            .iter()
            .try_for_each(|finding| writeln!(f, "{:11}{}.", finding.kind.to_uppercase(), finding.message))?;
        let mut headers = std::collections::BTreeSet::new();
        let suggestions = self.patterns.iter().filter_map(|pattern| pattern.suggestion.as_ref());
        let mut suggestions = suggestions.filter(|table| headers.insert(table.lines().next())).take(3).peekable();
        if suggestions.peek().is_some() {
            writeln!(
                f,
                "\n# To start from. Table and column names are guesses; `keepwarm diff` shows whether the values match."
            )?;
        }
        suggestions.try_for_each(|table| write!(f, "\n{table}"))
    }
}
