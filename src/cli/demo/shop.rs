//! The demo's application: ordinary cache-aside readers of a product page that adds up the product's reviews.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use redis::AsyncTypedCommands;
use redis::aio::MultiplexedConnection;
use serde::Serialize;
use sqlx::sqlite::{SqliteConnectOptions, SqlitePool, SqlitePoolOptions};
use sqlx::{AssertSqlSafe, Executor};

use crate::time::{self, Millis, SECOND};

pub const READERS: u64 = 50;
pub const PRODUCTS: u64 = 200;
const REVIEWS_EACH: u64 = 5000;
pub const TTL_SECONDS: u64 = 3;
/// Every fiftieth product has been withdrawn, and readers still ask for it.
const WITHDRAWN: u64 = 50;
const PAGE: &str = "SELECT id, json_object('id', id, 'name', name, 'stars', (SELECT round(avg(stars), 2) FROM review WHERE product = product.id)) AS value FROM product";

#[derive(Default, Serialize)]
pub struct Measured {
    pub reads: u64,
    pub misses: u64,
    pub queries: u64,
    pub rows: u64,
    pub p99_ms: f64,
}

pub struct Shop {
    database: SqlitePool,
    redis: MultiplexedConnection,
    redis_url: String,
}

impl Shop {
    pub async fn open(folder: &Path) -> Result<Self> {
        let options = SqliteConnectOptions::new().filename(folder.join("shop.db")).create_if_missing(true);
        let database = SqlitePoolOptions::new().max_connections(4).connect_with(options).await?;
        let count =
            |last: u64| format!("WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {last})");
        let schema = format!(
            "CREATE TABLE product (id INTEGER PRIMARY KEY, name TEXT);
             CREATE TABLE review (product INTEGER, stars INTEGER);
             {} INSERT INTO product SELECT i, 'Product ' || i FROM n WHERE i % {WITHDRAWN} <> 0;
             {} INSERT INTO review SELECT 1 + (i - 1) / {REVIEWS_EACH}, 1 + i * i % 5 FROM n;
             CREATE INDEX by_product ON review (product);",
            count(PRODUCTS),
            count(PRODUCTS * REVIEWS_EACH)
        );
        database.execute(AssertSqlSafe(schema)).await?;
        let redis_url = format!("unix://{}", folder.join("redis.sock").display());
        let (client, give_up_at) = (redis::Client::open(redis_url.as_str())?, time::now() + 10 * SECOND);
        let config = redis::AsyncConnectionConfig::new().set_response_timeout(None);
        loop {
            match client.get_multiplexed_async_connection_with_config(&config).await {
                Err(_) if time::now() < give_up_at => time::sleep(SECOND / 20).await,
                connected => {
                    return Ok(Self {
                        database,
                        redis: connected.context("the private Redis did not start")?,
                        redis_url,
                    });
                }
            }
        }
    }

    /// Writes the files that an operator would, and returns the settings' path.
    pub fn configure_keepwarm(&self, folder: &Path) -> Result<PathBuf> {
        let (url, query, ttl, ids) = (
            self.redis_url.as_str(),
            format!("{PAGE} WHERE id IN (:ids)"),
            format!("{TTL_SECONDS}s"),
            Vec::from_iter(1..=PRODUCTS as i64),
        );
        let settings = toml::toml! {
            redis.url = url
            source.shop.url = "sqlite:shop.db"
        };
        let schedule = toml::toml! {
            cache.product = { source = "shop", key = "product:{id}", query = query, format = "raw", ttl = ttl, null_marker = "" }
            keep.everything = { cache = "product", ids = ids }
        };
        std::fs::create_dir(folder.join("schedules"))?;
        std::fs::write(folder.join("schedules/shop.toml"), schedule.to_string())?;
        std::fs::write(folder.join("keepwarm.toml"), settings.to_string())?;
        Ok(folder.join("keepwarm.toml"))
    }

    pub async fn serve(&self, length: Millis) -> Result<Measured> {
        let until = Instant::now() + time::duration(length);
        let reads = try_join_all((0..READERS).map(|seed| self.reader(seed, until))).await?.concat();
        let mut latencies: Vec<Duration> = reads.iter().map(|(latency, _)| *latency).collect();
        latencies.sort_unstable();
        let misses = reads.iter().filter(|(_, missed)| *missed).count() as u64;
        let p99_ms = latencies[latencies.len() * 99 / 100].as_secs_f64() * 1000.0;
        Ok(Measured { reads: reads.len() as u64, misses, queries: misses, rows: misses, p99_ms })
    }

    /// Each read's latency, and whether it missed.
    async fn reader(&self, seed: u64, until: Instant) -> Result<Vec<(Duration, bool)>> {
        let (mut redis, mut rng, mut reads) = (self.redis.clone(), fastrand::Rng::with_seed(seed), Vec::new());
        while Instant::now() < until {
            // Low ids are the popular ones.
            let id = 1 + (rng.f64().powi(3) * PRODUCTS as f64) as i64;
            let (key, started) = (format!("product:{id}"), Instant::now());
            let missed = redis.get(&key).await?.is_none();
            if missed {
                let row: Option<(i64, String)> = sqlx::query_as(AssertSqlSafe(format!("{PAGE} WHERE id = ?")))
                    .bind(id)
                    .fetch_optional(&self.database)
                    .await?;
                if let Some((_, page)) = row {
                    redis.set_ex(&key, page, TTL_SECONDS).await?;
                }
            }
            reads.push((started.elapsed(), missed));
            time::sleep(rng.i64(10..40)).await;
        }
        Ok(reads)
    }
}
