//! What Redis says about itself and its keyspace.

use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};

use super::{CacheError, Redis};

/// INFO, summed over the masters.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Info {
    pub server: String,
    pub masters: usize,
    pub is_replica: bool,
    pub is_cluster_node: bool,
    pub keys: u64,
    /// The numbers of the databases that hold keys.
    pub databases: Vec<u32>,
    pub used_memory: u64,
    /// None without `maxmemory`.
    pub free_memory: Option<u64>,
    pub policy: String,
    pub hits: u64,
    pub misses: u64,
    pub expired: u64,
    pub evicted: u64,
    /// How many of the hits and misses are this process's own.
    pub own_hits: u64,
    pub own_misses: u64,
}

impl Info {
    fn is_before(&self, version: (u32, u32)) -> bool {
        let mut numbers = self.server.split([' ', '.']).filter_map(|part| part.parse::<u32>().ok());
        numbers.next().zip(numbers.next()).is_some_and(|own| own < version)
    }

    /// Before 6.2 there is no SET with PXAT.
    pub fn is_too_old(&self) -> bool {
        self.is_before((6, 2))
    }

    /// The bytes that a key with a TTL takes besides its name and value: an object header and its place in two tables.
    /// Newer servers keep the name and the expiry in the object, and have no table entries.
    pub fn key_overhead(&self) -> usize {
        let is_compact =
            !self.server.is_empty() && !self.is_before(if self.server.starts_with("Valkey") { (8, 1) } else { (8, 2) });
        if is_compact { 16 + 8 + 2 * 12 } else { 16 + 2 * (24 + 11) }
    }
}

/// A SCAN of every master, a step at a time.
pub struct Scan {
    pattern: String,
    /// Each master's cursor, or None when it is done.
    cursors: Vec<Option<u64>>,
}

impl Scan {
    pub fn new(pattern: &str) -> Self {
        Self { pattern: pattern.to_owned(), cursors: Vec::new() }
    }

    pub fn is_done(&self) -> bool {
        !self.cursors.is_empty() && self.cursors.iter().all(Option::is_none)
    }
}

impl Redis {
    pub async fn ping(&self) -> Result<(), CacheError> {
        self.routes().await?.skews().await.map(drop)
    }

    /// False also where Redis will not say.
    pub async fn is_empty(&self) -> bool {
        let Ok(routes) = self.routes().await else { return false };
        let sizes = routes.masters.iter().map(async |node| node.query::<u64>(&mut redis::cmd("DBSIZE")).await);
        try_join_all(sizes).await.is_ok_and(|sizes| sizes.iter().all(|&size| size == 0))
    }

    pub async fn info(&self) -> Result<Info, CacheError> {
        let mut info = Info::default();
        for node in &self.routes().await?.masters {
            let text: String = node.query(&mut redis::cmd("INFO")).await?;
            let field = |name: &str| text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
            let number = |name| field(name).and_then(|text| text.parse::<u64>().ok()).unwrap_or(0);
            let keys =
                field(&format!("db{}", self.database())).and_then(|text| text.split(['=', ',']).nth(1)?.parse().ok());
            let free = (number("maxmemory") > 0).then(|| number("maxmemory").saturating_sub(number("used_memory")));
            info = Info {
                // Valkey also reports a redis_version, of 7.2.4.
                server: field("valkey_version").map_or_else(
                    || format!("Redis {}", field("redis_version").unwrap_or("?")),
                    |version| format!("Valkey {version}"),
                ),
                masters: info.masters + 1,
                is_replica: info.is_replica || field("role") == Some("slave"),
                is_cluster_node: number("cluster_enabled") == 1,
                databases: text
                    .lines()
                    .filter_map(|line| line.strip_prefix("db")?.split_once(':')?.0.parse().ok())
                    .collect(),
                keys: info.keys + keys.unwrap_or(0),
                used_memory: info.used_memory + number("used_memory"),
                free_memory: free.map(|free| free + info.free_memory.unwrap_or(0)),
                policy: field("maxmemory_policy").unwrap_or("unknown").to_owned(),
                hits: info.hits + number("keyspace_hits"),
                misses: info.misses + number("keyspace_misses"),
                expired: info.expired + number("expired_keys"),
                evicted: info.evicted + number("evicted_keys"),
                own_hits: self.lookups[1].load(Relaxed),
                own_misses: self.lookups[0].load(Relaxed),
            };
        }
        Ok(info)
    }

    /// Looks at about 500 keys on each master. Keys that are not UTF-8 are left out.
    pub async fn scan(&self, scan: &mut Scan) -> Result<Vec<String>, CacheError> {
        let (routes, mut found) = (self.routes().await?, Vec::new());
        scan.cursors.resize(routes.masters.len(), Some(0));
        for (node, cursor) in routes.masters.iter().zip(&mut scan.cursors) {
            let Some(position) = *cursor else { continue };
            let (next, keys): (u64, Vec<Vec<u8>>) = node
                .query(redis::cmd("SCAN").arg(position).arg("MATCH").arg(&scan.pattern).arg("COUNT").arg(500))
                .await?;
            *cursor = (next != 0).then_some(next);
            found.extend(keys.into_iter().filter_map(|key| String::from_utf8(key).ok()));
        }
        Ok(found)
    }

    /// Each key's type, TTL in milliseconds, and bytes of memory where the server tells.
    pub async fn inspect(&self, keys: &[&str]) -> Result<Vec<(String, i64, Option<u64>)>, CacheError> {
        let each =
            |words: &[&str]| keys.iter().map(|&key| (key, redis::Cmd::new().arg(words).arg(key).take())).collect();
        let (types, ttls) =
            (self.query_each::<String>(each(&["TYPE"])).await?, self.query_each::<i64>(each(&["PTTL"])).await?);
        let sizes =
            self.query_each::<Option<u64>>(each(&["MEMORY", "USAGE"])).await.unwrap_or_else(|_| vec![None; keys.len()]);
        Ok(types.into_iter().zip(ttls).zip(sizes).map(|((kind, ttl), size)| (kind, ttl, size)).collect())
    }

    /// The first 64 KiB of a string, or the fields of a small hash.
    pub async fn peek(&self, key: &str, is_hash: bool) -> Result<Vec<Vec<u8>>, CacheError> {
        if is_hash {
            let (_, fields): (u64, Vec<Vec<u8>>) =
                self.query(key, redis::cmd("HSCAN").arg(key).arg(0).arg("COUNT").arg(100)).await?;
            return Ok(fields.into_iter().step_by(2).collect());
        }
        Ok(vec![self.query(key, redis::cmd("GETRANGE").arg(key).arg(0).arg(65_535)).await?])
    }
}
