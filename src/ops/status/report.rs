//! The snapshot as the terminal shows it.

use std::fmt;

use jiff::Timestamp;

use super::{RuleStatus, SourceStatus, Status};
use crate::calendar::Phase;
use crate::engine::Severity;
use crate::ops::text::{self, count, number};
use crate::scheduler::Counts;
use crate::time::{self, Millis};

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}.", self.summary)?;
        for trouble in &self.troubles {
            let label = if trouble.severity == Severity::Error { "ERROR" } else { "WARNING" };
            writeln!(f, "\n{label}  {}.\n  -> {}.", trouble.message.trim_end_matches('.'), trouble.remedy)?;
        }
        writeln!(f)?;
        let rule = |rule: &RuleStatus| {
            let window = rule.window.unwrap_or_default();
            let edge =
                |verb, at: Option<Timestamp>| at.map(|at| format!("{verb} {}", text::relative(at))).unwrap_or_default();
            let next =
                if rule.phase == Phase::Open { edge("closes", window.until) } else { edge("opens", window.from) };
            let Counts { kept, warm, missing, absent, foreign, failed, .. } = rule.counts;
            let is_counted = rule.phase.is_active() && self.leader.is_none();
            let counts = [warm, missing, absent, foreign + failed]
                .map(|count| if is_counted { number(count) } else { "-".into() });
            let state = if rule.paused { "paused" } else { rule.phase.name() };
            [
                vec![rule.name.clone(), state.into(), number(rule.listed.map_or(kept, |listed| listed as u64))],
                counts.to_vec(),
                vec![next],
            ]
            .concat()
        };
        text::table(
            f,
            &["rule", "state", ">keys", ">warm", ">no row", ">absent", ">failed", ""],
            self.rules.iter().map(rule),
        )?;
        writeln!(f)?;
        let source = |source: &SourceStatus| {
            let state = [
                (source.paused, "paused"),
                (source.breaker_open || (source.errors > 0 && source.queries == 0), "failing"),
                (source.slowed, "slowed"),
            ]
            .iter()
            .find(|(is, _)| *is)
            .map_or("ok", |(_, state)| state);
            let rates = [source.current_rate, source.needed_rate, source.rate as f64].map(text::rate);
            let lag = source
                .lag_seconds
                .map(|lag| format!("replica, {} behind", time::human((lag * 1000.0) as Millis)))
                .unwrap_or_default();
            [vec![source.name.clone(), state.into()], rates.to_vec(), vec![number(source.errors), lag]].concat()
        };
        text::table(
            f,
            &["source", "state", ">reading", ">needs", ">budget", ">errors", ""],
            self.sources.iter().map(source),
        )?;
        write!(
            f,
            "\nkeepwarm {} named {:?}, {}, up {}.",
            self.version,
            self.name,
            self.role,
            time::human(self.uptime_seconds * 1000)
        )?;
        if let Some(redis) = &self.redis {
            let ratio = self.hit_ratio.map(|ratio| format!(", hit ratio {}", text::percent(ratio))).unwrap_or_default();
            write!(f, " {}, {} used{ratio}.", redis.server, text::bytes(redis.used_memory))?;
        }
        writeln!(f)?;
        for dip in self.dips.iter().take(1) {
            let [from, to] = [dip.usual_ratio, dip.lowest_ratio].map(text::percent);
            let keys = if dip.keys.is_empty() {
                String::new()
            } else {
                format!(", such as {}", dip.keys[..dip.keys.len().min(3)].join(", "))
            };
            writeln!(
                f,
                "Last dip: {}, from {from} to {to}, as {} expired and {} were evicted{keys}.",
                text::relative(dip.at),
                count(dip.expired_keys, "key"),
                number(dip.evicted_keys)
            )?;
        }
        Ok(())
    }
}
