//! `keepwarm plan`

use std::fmt;

use anyhow::Result;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};

use super::forecast::{Forecast, Load, Sample};
use super::text::{self, bytes, count, rate};
use super::{Answer, chosen_rules};
use crate::calendar::Window;
use crate::config::{ListSource, Rule};
use crate::engine::Engine;
use crate::time::{self, Millis};

#[derive(Debug, clap::Args, Serialize, Deserialize)]
pub struct Plan {
    /// The rules [default: all that have not ended]
    rules: Vec<String>,
    /// How many windows of a recurring rule to show
    #[arg(long, default_value_t = 3, value_name = "N")]
    windows: u16,
}

#[derive(Serialize)]
struct Timeline {
    windows: Vec<Entry>,
    /// None if Redis has no `maxmemory`, or does not say.
    free_memory: Option<u64>,
}

#[derive(Serialize)]
struct Entry {
    rule: String,
    timezone: String,
    #[serde(skip)]
    zone: TimeZone,
    warming_from: Option<Timestamp>,
    #[serde(flatten)]
    window: Window,
    keys: usize,
    #[serde(flatten)]
    load: Load,
    memory: Option<u64>,
    sample: Option<Sample>,
    notes: Vec<String>,
}

impl Plan {
    pub async fn run(self, engine: &Engine) -> Result<Answer> {
        let (world, now) = (engine.world(), Timestamp::now());
        let rules = chosen_rules(&world, &self.rules, |rule| rule.calendar.window(now).is_some())?;
        let forecast = Forecast::sample(&world, &rules, 2000).await?;
        let free_memory = engine.redis.info().await.ok().and_then(|info| info.free_memory);
        let mut windows = Vec::new();
        for rule in &rules {
            let (keys, sample) = (forecast.keys(rule), forecast.samples.get(rule.name.as_str()));
            for window in rule.calendar.coming(now).take(self.windows.into()) {
                let load = tokio::task::block_in_place(|| forecast.load(rule, window, now));
                let mut notes = notes(rule, window, keys, &load, now);
                let memory = sample.map(|sample| (sample.bytes_per_key * keys as f64) as u64);
                if let Some((needed, free)) =
                    memory.zip(sample).map(|(memory, sample)| memory as f64 * sample.absent_share).zip(free_memory)
                    && needed > free as f64
                {
                    notes.push(format!(
                        "It does not fit: it needs {} more, and Redis has {} free",
                        bytes(needed as u64),
                        bytes(free)
                    ));
                }
                let zone = rule.calendar.zone.clone();
                let warming_from = window.from.map(|from| time::shift(from, -rule.calendar.lead));
                windows.push(Entry {
                    rule: rule.name.clone(),
                    timezone: zone.iana_name().unwrap_or("UTC").into(),
                    zone,
                    warming_from,
                    window,
                    keys,
                    load,
                    memory,
                    sample: sample.cloned(),
                    notes,
                });
            }
        }
        windows.sort_by_key(|entry| entry.warming_from);
        Ok(Answer::new(&Timeline { windows, free_memory }, true))
    }
}

fn notes(rule: &Rule, window: Window, keys: usize, load: &Load, now: Timestamp) -> Vec<String> {
    let (mut notes, timing) = (Vec::new(), rule.cache.timing);
    let seconds = |seconds: f64| time::human((seconds * 1000.0) as Millis);
    match rule.list {
        ListSource::Fed if keys == 0 => {
            notes.push(format!("It has no list yet. Run `keepwarm feed {} FILE`", rule.name))
        }
        ListSource::Hot(_) => notes.push("Hot keys get only the budget that the lists leave".into()),
        _ => {}
    }
    if window.from.is_some_and(|from| from > now) {
        if rule.calendar.lead == 0 {
            notes.push("It has no lead, so warming starts only when it opens".into());
        } else if rule.cache.is_timed() {
            notes.push(format!(
                "Opening values are staged during the lead, switched in at the opening, and confirmed within {}",
                seconds(load.reread_seconds)
            ));
        } else {
            notes.push(format!("Values do not switch at the opening, since the query has no :now. With refresh_at they are re-read within {}", seconds(load.reread_seconds)));
        }
    }
    if window.until.is_some() {
        let lapse = format!(
            "keys would start to lapse {} after the daemon died, and all be gone after {}",
            time::human(crate::scheduler::margin(timing.ttl)),
            time::human((timing.ttl as f64 * (1.0 + timing.jitter)) as Millis)
        );
        notes.push(if rule.hold {
            format!("TTLs outlast the window. Without hold, {lapse}")
        } else {
            format!("Without hold = true, {lapse}")
        });
    }
    notes
}

impl fmt::Display for Timeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.windows.is_empty() {
            return writeln!(f, "No window is open or still to come.");
        }
        for (index, entry) in self.windows.iter().enumerate() {
            let Entry { window, load, zone, .. } = entry;
            writeln!(
                f,
                "{}{}{}",
                if index > 0 { "\n" } else { "" },
                entry.rule,
                if *window == Window::default() { " (always)" } else { "" }
            )?;
            let mut line = |label: &str, text: String| writeln!(f, "  {label:9}{text}");
            for (label, at) in [
                ("warms", entry.warming_from.filter(|at| Some(*at) != window.from)),
                ("opens", window.from),
                ("closes", window.until),
            ] {
                let Some(at) = at else { continue };
                let utc = if entry.timezone == "UTC" {
                    String::new()
                } else {
                    format!(" = {}", text::local(at, &TimeZone::UTC))
                };
                line(label, format!("{}{utc} ({})", text::local(at, zone), text::relative(at)))?;
            }
            let missing = entry
                .sample
                .as_ref()
                .filter(|sample| sample.missing_share > 0.0)
                .map(|sample| format!(", about {} without a row", text::percent(sample.missing_share)));
            line("keys", format!("{}{}", text::number(entry.keys), missing.unwrap_or_default()))?;
            line(
                "warm-up",
                load.warm_up_seconds.map_or("never ends".into(), |seconds| time::human((seconds * 1000.0) as Millis)),
            )?;
            line(
                "load",
                format!(
                    "{}; with the source's other rules {} of a budget of {}",
                    rate(load.own_rate),
                    rate(load.source_rate),
                    rate(load.budget as f64)
                ),
            )?;
            if let Some((memory, sample)) = entry.memory.zip(entry.sample.as_ref()) {
                line(
                    "memory",
                    format!(
                        "{}; {}",
                        bytes(memory),
                        self.free_memory.map_or("Redis reports no maxmemory".into(), |free| format!(
                            "Redis has {} free",
                            bytes(free)
                        ))
                    ),
                )?;
                let largest: Vec<String> =
                    sample.largest.iter().map(|(key, size)| format!("{key} ({})", bytes(*size as u64))).collect();
                line("largest", format!("{}, of {} sampled", largest.join(", "), count(sample.size, "key")))?;
            }
            entry.notes.iter().try_for_each(|note| line("note", format!("{note}.")))?;
            load.shortfalls.iter().try_for_each(|shortfall| line("PROBLEM", format!("{shortfall}.")))?;
        }
        Ok(())
    }
}
