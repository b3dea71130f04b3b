//! `keepwarm doctor`: a gentle survey of a Redis that keepwarm may never have touched. It only reads.

mod findings;
mod patterns;
mod suggest;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};

use super::progress::Meter;
use crate::cache::{Info, Redis, Scan};
use crate::config::{Document, Settings};
use crate::ops::{Answer, Progress};
use crate::problem::Problem;
use crate::time::{self, Millis, SECOND};
use findings::{Diagnosis, Pattern};

/// How long the application's traffic is watched, before the survey's own lookups would blur it.
const WATCH: Millis = 2 * SECOND;
const SHOWN_PATTERNS: usize = 12;
const PEEKS: usize = 20;

#[derive(clap::Args)]
pub struct Doctor {
    /// The Redis to survey [default: the one in keepwarm.toml]
    #[arg(long, value_name = "URL")]
    redis: Option<String>,
    /// The most keys to look at
    #[arg(long, default_value_t = 50_000, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=5_000_000))]
    keys: u32,
}

struct Key {
    name: String,
    kind: String,
    /// From the start of the survey. None if it has no TTL.
    expires_in: Option<Millis>,
    bytes: Option<u64>,
}

impl Doctor {
    pub async fn run(self, settings: impl FnOnce() -> Result<Settings, Problem>) -> Result<Answer> {
        let (redis, source) = match &self.redis {
            Some(url) => (connect(url).await?, None),
            None => {
                let settings = settings().map_err(|problem| Problem {
                    remedy: format!("{}. Or give --redis URL", problem.remedy),
                    ..problem
                })?;
                (Redis::new(&settings.redis)?, settings.sources.into_keys().next())
            }
        };
        redis.ping().await.map_err(|error| anyhow::anyhow!("Redis: {error}. Check that it is up, and its URL"))?;
        let traffic = watch(&redis).await;
        let (keys, is_whole) = self.survey(&redis).await?;
        let scale = traffic
            .as_ref()
            .filter(|_| !is_whole)
            .map_or(1.0, |(_, info)| (info.keys as f64 / keys.len().max(1) as f64).max(1.0));

        let groups = patterns::group(&keys.iter().map(|key| key.name.as_str()).collect::<Vec<_>>());
        let mut patterns = Vec::new();
        for (template, members) in &groups {
            let members: Vec<&Key> = members.iter().map(|&index| &keys[index]).collect();
            let mut pattern = Pattern::of(template, &members, scale);
            if patterns.len() < SHOWN_PATTERNS {
                let samples = peek(&redis, &members, &pattern.kind).await;
                (pattern.format, pattern.suggestion) =
                    suggest::cache_table(&pattern, &samples, source.as_deref().unwrap_or("shop"));
            }
            patterns.push(pattern);
        }
        Ok(Answer::new(&Diagnosis::new(traffic, &keys, patterns, SHOWN_PATTERNS), true))
    }

    /// The keys, and whether those are all of them. Redis rests for as long as each step took.
    async fn survey(&self, redis: &Redis) -> Result<(Vec<Key>, bool)> {
        let (mut scan, mut keys, mut meter, started) = (Scan::new("*"), Vec::new(), Meter::default(), time::now());
        let mut seen = hashbrown::HashSet::new();
        while !scan.is_done() && seen.len() < self.keys as usize {
            let step = time::now();
            let mut names = redis.scan(&mut scan).await.context("this user may not SCAN")?;
            names.retain(|name| seen.insert(name.clone()) && !name.starts_with("keepwarm:"));
            let facts = redis.inspect(&names.iter().map(String::as_str).collect::<Vec<_>>()).await?;
            for (name, (kind, ttl, bytes)) in
                names.into_iter().zip(facts).filter(|(_, (kind, ttl, _))| kind != "none" && *ttl != -2)
            {
                keys.push(Key { name, kind, expires_in: (ttl >= 0).then(|| time::now() - started + ttl), bytes });
            }
            meter.show(&Progress { label: "surveying".into(), done: keys.len() as u64, total: self.keys.into() });
            time::sleep(1 + time::now() - step).await;
        }
        Ok((keys, scan.is_done()))
    }
}

/// A URL may be that of one node of a cluster.
async fn connect(url: &str) -> Result<Redis, Problem> {
    let open = |table: toml::Table| {
        let document = Arc::new(Document { path: PathBuf::from("--redis"), text: table.to_string() });
        Settings::parse(document, std::iter::empty())
            .and_then(|settings| Redis::new(&settings.redis))
            .map_err(|problem| Problem { line: None, ..problem })
    };
    let single = open(toml::toml! { redis.url = url })?;
    if single.info().await.is_ok_and(|info| info.is_cluster_node) {
        open(toml::toml! { redis.cluster = [url] })
    } else {
        Ok(single)
    }
}

async fn watch(redis: &Redis) -> Option<(Info, Info)> {
    let before = redis.info().await.ok()?;
    time::sleep(WATCH).await;
    Some((before, redis.info().await.ok()?))
}

/// Some values of a pattern, the smallest among them, since those may be null markers. For a hash, its fields.
async fn peek(redis: &Redis, members: &[&Key], kind: &str) -> Vec<Vec<u8>> {
    let mut members: Vec<&Key> = members.iter().copied().filter(|key| key.kind == kind).collect();
    members.sort_by_key(|key| key.bytes);
    let chosen: Vec<&&Key> = match kind {
        "string" => {
            members.iter().take(3).chain(members.iter().skip(3).step_by(members.len().div_ceil(PEEKS))).collect()
        }
        "hash" => members.get(members.len() / 2).into_iter().collect(),
        _ => Vec::new(),
    };
    let mut samples = Vec::new();
    for key in chosen {
        samples.extend(redis.peek(&key.name, kind == "hash").await.unwrap_or_default());
    }
    samples
}
