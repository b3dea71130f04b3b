//! Access counts from Redis itself.
//!
//! keepwarm sends no command about a key during a burst, so a key can never look hot because it is kept.

use std::collections::HashMap;

use futures_util::StreamExt;
use futures_util::future::try_join_all;
use redis::{FromRedisValue, Value};

use super::node::{CONNECT_TIMEOUT, Node};
use super::{CacheError, Redis};
use crate::time::{self, Millis};

/// Commands whose first argument is a key that is read. MGET reads all of its arguments.
const READS: [&str; 20] = [
    "get",
    "mget",
    "getex",
    "getrange",
    "hget",
    "hmget",
    "hgetall",
    "hvals",
    "hkeys",
    "lrange",
    "lindex",
    "smembers",
    "sismember",
    "srandmember",
    "zrange",
    "zrevrange",
    "zrangebyscore",
    "zrevrangebyscore",
    "zscore",
    "zrevrank",
];

impl Redis {
    /// The keys that clients read during `burst`, once for each read. Values pass through here, and are dropped.
    pub async fn monitor(&self, burst: Millis) -> Result<Vec<String>, CacheError> {
        let routes = self.routes().await?;
        let _quiet = self.quiet.write().await;
        let mut bursts = Vec::new();
        for node in &routes.masters {
            bursts.push(monitor(node, self.database(), burst));
        }
        Ok(try_join_all(bursts).await?.concat())
    }

    /// The crate's monitor takes a refusal for success, so this asks on a connection that shows the answer.
    pub async fn may_monitor(&self) -> Result<(), CacheError> {
        let mut connection = self.routes().await?.masters[0]
            .client
            .get_multiplexed_async_connection_with_config(&Node::connection_config())
            .await?;
        Ok(redis::cmd("MONITOR").exec_async(&mut connection).await?)
    }

    /// Up to 64 keys from each master, with an estimate of their reads during `burst`. Needs Redis 8.6.
    pub async fn hot_keys(&self, burst: Millis) -> Result<Vec<(String, f64)>, CacheError> {
        let (routes, mut by_bytes) = (self.routes().await?, Vec::new());
        let quiet = self.quiet.write().await;
        for node in &routes.masters {
            // DURATION ends the tracking even if keepwarm dies.
            node.query::<()>(
                redis::cmd("HOTKEYS").arg(&["START", "METRICS", "1", "NET", "COUNT", "64", "DURATION", "2"]),
            )
            .await?;
        }
        time::sleep(burst).await;
        for node in &routes.masters {
            node.query::<()>(redis::cmd("HOTKEYS").arg("STOP")).await?;
            let reports: Vec<HashMap<String, Value>> = node.query(redis::cmd("HOTKEYS").arg("GET")).await?;
            for ranking in reports.iter().filter_map(|report| report.get("by-net-bytes")) {
                let ranking = Vec::<(Vec<u8>, f64)>::from_redis_value_ref(ranking)?;
                by_bytes
                    .extend(ranking.into_iter().filter_map(|(key, bytes)| Some((String::from_utf8(key).ok()?, bytes))));
            }
        }
        drop(quiet);
        // Redis ranks by bytes moved. One read moves the key, the value and some framing.
        let lengths = self
            .exchange(by_bytes.iter().map(|(key, _)| (key.as_str(), redis::cmd("STRLEN").arg(key).take())).collect())
            .await;
        let length = |reply: Result<super::exchange::Reply, _>| {
            reply.ok().and_then(|reply| f64::from_redis_value(reply.value).ok()).unwrap_or(1000.0)
        };
        Ok(by_bytes
            .iter()
            .zip(lengths)
            .map(|((key, bytes), reply)| (key.clone(), (bytes / (length(reply) + key.len() as f64 + 28.0)).max(1.0)))
            .collect())
    }

    /// The highest scores of a sorted set. It belongs to the application, so it is only read.
    pub async fn top_scores(&self, set: &str, count: usize) -> Result<Vec<(Vec<u8>, f64)>, CacheError> {
        let mut scores = Vec::new();
        while scores.len() < count {
            let page: Vec<(Vec<u8>, f64)> = self
                .query(
                    set,
                    redis::cmd("ZREVRANGE").arg(set).arg(scores.len()).arg(scores.len() + 999).arg("WITHSCORES"),
                )
                .await?;
            let is_last = page.len() < 1000;
            scores.extend(page);
            if is_last {
                break;
            }
        }
        Ok(scores)
    }
}

async fn monitor(node: &Node, database: i64, burst: Millis) -> Result<Vec<String>, CacheError> {
    let monitor = tokio::time::timeout(CONNECT_TIMEOUT, node.client.get_async_monitor())
        .await
        .map_err(|_| CacheError::new("MONITOR timed out"))??;
    let lines = monitor.into_on_message::<String>().take_until(time::sleep(burst));
    let (mut lines, mut keys) = (std::pin::pin!(lines), Vec::new());
    while let Some(line) = lines.next().await {
        keys.extend(keys_read(&line, database).unwrap_or_default());
    }
    Ok(keys)
}

/// Reads a line such as `1339518083.107412 [0 127.0.0.1:60866] "get" "product:7"`.
fn keys_read(line: &str, database: i64) -> Option<Vec<String>> {
    let (client, words) = line.split_once("] \"")?;
    let (command, mut rest) = words.split_once('"')?;
    let in_database = client.split_once('[')?.1.split(' ').next()?.parse() == Ok(database);
    if !in_database || !READS.iter().any(|read| read.eq_ignore_ascii_case(command)) {
        return None;
    }
    let mut keys = Vec::new();
    while let Some(quoted) = rest.strip_prefix(" \"") {
        let key;
        (key, rest) = unquote(quoted)?;
        keys.extend(String::from_utf8(key).ok());
        if !command.eq_ignore_ascii_case("mget") {
            break;
        }
    }
    Some(keys)
}

/// The bytes up to the closing quote, and the text after it.
fn unquote(mut text: &str) -> Option<(Vec<u8>, &str)> {
    let mut bytes = Vec::new();
    loop {
        let (byte, width) = match text.as_bytes() {
            [b'"', ..] => return Some((bytes, &text[1..])),
            [b'\\', b'x', ..] => (u8::from_str_radix(text.get(2..4)?, 16).ok()?, 4),
            [b'\\', escaped @ (b'"' | b'\\'), ..] => (*escaped, 2),
            // The other escapes are control characters, which no id has.
            [b'\\', _, ..] => (b'\n', 2),
            [byte, ..] => (*byte, 1),
            [] => return None,
        };
        bytes.push(byte);
        text = text.get(width..)?;
    }
}

#[cfg(test)]
mod tests {
    use super::keys_read;

    #[test]
    fn only_reads_of_this_database_count() {
        let read = |line| keys_read(line, 2).unwrap_or_default();
        assert_eq!(read(r#"1.5 [2 [::1]:5] "MGET" "a\"b" "\xe6\x9d\xaf""#), ["a\"b", "杯"]);
        assert_eq!(read(r#"1.5 [2 lua] "hget" "k" "field""#), ["k"]);
        assert!(read(r#"1.5 [0 127.0.0.1:5] "get" "k""#).is_empty());
        assert!(read(r#"1.5 [2 127.0.0.1:5] "set" "k" "v""#).is_empty());
    }
}
