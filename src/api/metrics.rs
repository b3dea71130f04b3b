//! `GET /metrics`, in Prometheus's text format. Labels are names from the files or fixed words, never keys.

use std::fmt::Write;
use std::sync::Arc;

use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;

use super::COUNTS_AGE;
use crate::engine::{Engine, Severity};
use crate::ops::{CacheStatus, RuleStatus, SourceStatus, Status};
use crate::refresh::LATENCY_BOUNDS;
use crate::scheduler::Counts;

/// A metric's name, its help, and how to read it.
type Metric<T> = (&'static str, &'static str, fn(&T) -> f64);

const OF_DAEMON: [Metric<Status>; 9] = [
    ("leader", "1 if this instance leads.", |status| flag(status.role == "leader")),
    ("ready", "1 if /readyz says so.", |status| flag(status.is_ready())),
    ("stalled", "1 if the scheduler has stopped making progress.", |status| flag(status.is_stalled)),
    ("reload_ok", "0 if the files on disk could not be applied.", |status| flag(!status.has_trouble("reload"))),
    ("reloads_total", "Reloads that were applied.", |status| status.reloads as f64),
    ("reload_failures_total", "Reloads that were refused.", |status| status.failed_reloads as f64),
    ("redis_up", "1 if Redis answers.", |status| flag(!status.has_trouble("Redis"))),
    ("redis_tracking", "1 if Redis reports changed keys at once.", |status| flag(status.tracking)),
    ("kept_share", "Below 1 while Redis is full and the coldest keys are let go.", |status| {
        status.kept_share.unwrap_or(1.0)
    }),
];

const OF_CACHE: [Metric<CacheStatus>; 15] = [
    ("keys_kept", "Keys that a rule keeps.", |cache| cache.counts.kept as f64),
    ("keys_warm", "Kept keys that hold a value.", |cache| cache.counts.warm as f64),
    ("keys_missing", "Kept keys with no row, which hold the null marker if there is one.", |cache| {
        cache.counts.missing as f64
    }),
    ("keys_absent", "Kept keys that are not in Redis.", |cache| cache.counts.absent as f64),
    ("keys_foreign", "Kept keys that hold a value of another format.", |cache| cache.counts.foreign as f64),
    ("keys_failed", "Kept keys whose value cannot be built.", |cache| cache.counts.failed as f64),
    ("keys_stale", "Keys that are kept alive without being read.", |cache| cache.counts.stale as f64),
    ("keys_lapsing", "Keys that will expire unless they are read soon.", |cache| cache.counts.lapsing as f64),
    ("queue_depth", "Keys that wait for a worker.", |cache| cache.counts.queued as f64),
    ("oldest_confirmation_seconds", "The age of the oldest confirmed value.", |cache| {
        cache.counts.oldest_confirmation_ms as f64 / 1000.0
    }),
    ("cache_held", "1 while the cache is held and nothing is written.", |cache| flag(cache.held.is_some())),
    ("cache_failing", "1 while the cache's batches fail.", |cache| flag(cache.failure.is_some())),
    ("lapses_total", "Keys that expired while they were kept.", |cache| cache.lapses as f64),
    ("losses_total", "Kept keys that were deleted, evicted or flushed.", |cache| cache.losses as f64),
    ("values_differing_total", "Values found to differ from the source, and replaced.", |cache| {
        cache.writes["replaced"] as f64
    }),
];

const OF_RULE: [Metric<RuleStatus>; 4] = [
    ("rule_active", "1 during the rule's lead and window.", |rule| flag(rule.phase.is_active())),
    ("rule_paused", "1 while the rule is paused.", |rule| flag(rule.paused)),
    ("rule_coverage", "The share of the rule's keys that hold a value or have no row.", |rule| coverage(rule.counts)),
    ("rule_keys_unstaged", "Keys whose value for the next edge is still to be loaded.", |rule| {
        rule.counts.unstaged as f64
    }),
];

const OF_SOURCE: [Metric<SourceStatus>; 8] = [
    ("source_budget", "The source's rate: the most ids read each second.", |source| source.rate as f64),
    ("source_needed_rate", "The ids each second that keeping the listed keys takes.", |source| source.needed_rate),
    ("source_ids_total", "Ids read.", |source| source.ids_read as f64),
    ("source_errors_total", "Queries and connections that failed.", |source| source.errors as f64),
    ("source_breaker_open", "1 while the source gets only probes.", |source| flag(source.breaker_open)),
    ("source_slowed", "1 while the source is read more slowly because its latency has climbed.", |source| {
        flag(source.slowed)
    }),
    ("source_paused", "1 while the source is paused.", |source| flag(source.paused)),
    ("source_lag_seconds", "How far a replica is behind.", |source| source.lag_seconds.unwrap_or(0.0)),
];

fn flag(is_set: bool) -> f64 {
    f64::from(u8::from(is_set))
}

fn coverage(counts: Counts) -> f64 {
    if counts.kept == 0 { 1.0 } else { (counts.warm + counts.missing) as f64 / counts.kept as f64 }
}

#[derive(Default)]
struct Exposition(String);

impl Exposition {
    /// Each sample is what follows the name, and a value. Names in labels need no escaping: see `Place::check_name`.
    fn family(&mut self, name: &str, help: &str, samples: impl IntoIterator<Item = (String, f64)>) {
        let kind = match name {
            _ if name.ends_with("_total") => "counter",
            _ if name.ends_with("_duration_seconds") => "histogram",
            _ => "gauge",
        };
        let _ = writeln!(self.0, "# HELP keepwarm_{name} {help}\n# TYPE keepwarm_{name} {kind}");
        samples.into_iter().for_each(|(labels, value)| _ = writeln!(self.0, "keepwarm_{name}{labels} {value}"));
    }

    fn table<T>(&mut self, metrics: &[Metric<T>], items: &[T], labels: impl Fn(&T) -> String) {
        for (name, help, read) in metrics {
            self.family(name, help, items.iter().map(|item| (labels(item), read(item))));
        }
    }
}

pub async fn get(State(engine): State<Arc<Engine>>) -> impl IntoResponse {
    let (status, mut out) = (Status::of(&engine, COUNTS_AGE), Exposition::default());
    out.family("build_info", "The version, as a label.", [(format!("{{version=\"{}\"}}", status.version), 1.0)]);
    out.table(&OF_DAEMON, std::slice::from_ref(&status), |_| String::new());
    let troubles = |(severity, name)| {
        (
            format!("{{severity=\"{name}\"}}"),
            status.troubles.iter().filter(|trouble| trouble.severity == severity).count() as f64,
        )
    };
    out.family(
        "troubles",
        "What `keepwarm status` reports.",
        [(Severity::Error, "error"), (Severity::Warning, "warning")].map(troubles),
    );
    out.family(
        "redis_hit_ratio",
        "The application's hit ratio, without keepwarm's own lookups.",
        status.hit_ratio.map(|ratio| (String::new(), ratio)),
    );
    let total =
        |read: fn(&crate::cache::Info) -> u64| status.redis.as_ref().map(|info| (String::new(), read(info) as f64));
    out.family("redis_expired_keys_total", "Redis's expired_keys, over all masters.", total(|info| info.expired));
    out.family("redis_evicted_keys_total", "Redis's evicted_keys, over all masters.", total(|info| info.evicted));

    out.table(&OF_CACHE, &status.caches, |cache| format!("{{cache=\"{}\"}}", cache.name));
    let writes = status.caches.iter().flat_map(|cache| {
        cache
            .writes
            .iter()
            .map(|(result, count)| (format!("{{cache=\"{}\",result=\"{result}\"}}", cache.name), *count as f64))
    });
    out.family(
        "writes_total",
        "Writes by result. Fenced ones were stopped because the application had changed the key.",
        writes,
    );
    out.table(&OF_RULE, &status.rules, |rule| format!("{{rule=\"{}\"}}", rule.name));
    out.table(&OF_SOURCE, &status.sources, |source| format!("{{source=\"{}\"}}", source.name));

    let mut latencies = Vec::new();
    for (name, supply) in &engine.world().sources {
        let traffic = supply.station.traffic();
        let bounds = LATENCY_BOUNDS.iter().map(|bound| (*bound as f64 / 1000.0).to_string()).chain(["+Inf".into()]);
        let counts = traffic.latencies.into_iter().chain([traffic.queries]);
        latencies.extend(
            bounds
                .zip(counts)
                .map(|(bound, count)| (format!("_bucket{{source=\"{name}\",le=\"{bound}\"}}"), count as f64)),
        );
        latencies.push((format!("_sum{{source=\"{name}\"}}"), traffic.total_latency as f64 / 1000.0));
        latencies.push((format!("_count{{source=\"{name}\"}}"), traffic.queries as f64));
    }
    out.family("source_query_duration_seconds", "How long batch queries take.", latencies);

    let received = engine.intake.lock().received;
    let samples =
        [("accepted", received.accepted), ("unmatched", received.unmatched), ("malformed", received.malformed)];
    out.family(
        "stats_samples_total",
        "Access samples by result.",
        samples.map(|(result, count)| (format!("{{result=\"{result}\"}}"), count as f64)),
    );
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], out.0)
}
