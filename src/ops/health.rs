//! What in a [`Status`] is trouble, and what to do about each.

use super::Status;
use super::status::{CacheStatus, SourceStatus};
use super::text::{count, percent, rate};
use crate::engine::Trouble;
use crate::time;

pub fn troubles(status: &Status) -> Vec<Trouble> {
    let mut found = Vec::new();
    if status.is_stalled {
        found.push(Trouble::error(
            "stalled",
            "the scheduler has stopped making progress",
            "Restart keepwarm; under systemd the watchdog does",
        ));
    }
    if let Some(share) = status.kept_share {
        let message = format!("Redis is full, so only the hottest {} of the keys are kept", percent(share));
        found.push(Trouble::error("Redis memory", message, "Raise maxmemory, or keep fewer or smaller keys"));
    }
    for rule in &status.rules {
        let name = &rule.name;
        if rule.awaits_list {
            let make = if rule.phase.is_active() { Trouble::error } else { Trouble::warning };
            found.push(make(
                format!("list of {name}"),
                format!("rule {name} has no list"),
                if rule.is_fed { format!("Run `keepwarm feed {name} FILE`") } else { "Check its ids_query".into() },
            ));
        }
        found.extend(rule.paused.then(|| paused("rule", name)));
    }
    status.sources.iter().for_each(|source| of_source(source, &mut found));
    if status.role == "leader" {
        status.caches.iter().for_each(|cache| of_cache(cache, &mut found));
    }
    found
}

fn paused(what: &str, name: &str) -> Trouble {
    Trouble::warning(
        format!("pause of {what} {name}"),
        format!("{what} {name} is paused, so its values grow old"),
        format!("Run `keepwarm resume {name}{}`", if what == "source" { " --source" } else { "" }),
    )
}

fn of_source(source: &SourceStatus, found: &mut Vec<Trouble>) {
    let name = &source.name;
    found.extend(source.paused.then(|| paused("source", name)));
    if source.needed_rate > source.rate as f64 {
        let message = format!(
            "the budget of source {name} cannot keep up: the keys need {} and rate is {}",
            rate(source.needed_rate),
            source.rate
        );
        let remedy = format!("Raise rate to {}, lengthen ttl, or keep fewer keys", (source.needed_rate * 1.2).ceil());
        found.push(Trouble::error(format!("budget of {name}"), message, remedy));
    }
    if source.breaker_open {
        let message = format!("source {name} is failing, so it gets only a probe now and then");
        found.push(Trouble::error(
            format!("breaker of {name}"),
            message,
            "Check the source; confirmed values are kept up to max_stale",
        ));
    } else if source.slowed {
        found.push(Trouble::warning(
            format!("latency of {name}"),
            format!("source {name} has slowed down, so it is read more slowly"),
            "Check its load",
        ));
    }
    if let Some(remedy) = &source.unknown_lag {
        found.push(Trouble::warning(
            format!("lag of {name}"),
            format!("source {name} may be a replica, and its lag cannot be measured"),
            remedy,
        ));
    }
}

fn of_cache(cache: &CacheStatus, found: &mut Vec<Trouble>) {
    let (name, counts) = (&cache.name, cache.counts);
    let keys = |number: u64| format!("cache {name} has {}", count(number, "key"));
    if let Some(hold) = &cache.held {
        found.push(Trouble::error(
            format!("hold of {name}"),
            format!("cache {name} is held: {}", hold.reason),
            hold.remedy(name),
        ));
    } else if let Some(example) = &cache.foreign_example {
        let message = format!("{} with a foreign value, left alone, such as {example}", keys(counts.foreign));
        found.push(Trouble::warning(
            format!("foreign values of {name}"),
            message,
            "Run `keepwarm diff` to see how they differ",
        ));
    }
    if let Some(failure) = &cache.failure {
        let remedy = "keepwarm keeps trying, writes no markers, and extends confirmed values up to max_stale";
        found.push(Trouble::error(
            format!("reads of {name}"),
            format!("cache {name} cannot be refreshed: {failure}"),
            remedy,
        ));
    }
    if let Some(example) = &cache.failed_example {
        let message = format!("{} that cannot be built, such as {example}", keys(counts.failed));
        found.push(Trouble::warning(
            format!("failed keys of {name}"),
            message,
            "Correct the rows or the query; `keepwarm ready RULE` lists them",
        ));
    }
    let remedy = "Deal with any other trouble shown here, or give the source a higher rate or more workers";
    if counts.lapsing > 0 {
        found.push(Trouble::error(
            format!("lapsing keys of {name}"),
            format!("{} that will expire unless read soon", keys(counts.lapsing)),
            remedy,
        ));
    } else if counts.stale > 0 {
        let message = format!(
            "{} kept alive unread; the oldest was confirmed {} ago",
            keys(counts.stale),
            time::human(counts.oldest_confirmation_ms)
        );
        found.push(Trouble::warning(format!("stale keys of {name}"), message, remedy));
    }
    if cache.recent_lapses > 0 {
        found.push(Trouble::warning(
            format!("lapses of {name}"),
            format!("{} that expired lately", keys(cache.recent_lapses)),
            "Run `keepwarm explain KEY` on one that readers missed",
        ));
    }
}
