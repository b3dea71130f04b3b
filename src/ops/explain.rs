//! `keepwarm explain`

use std::fmt;

use anyhow::Result;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Answer;
use super::text::{self, relative};
use crate::calendar::Phase;
use crate::config::ListSource;
use crate::engine::{Engine, World};
use crate::refresh::Presence;
use crate::time::{self, NEVER};

#[derive(Debug, clap::Args, Serialize, Deserialize)]
pub struct Explain {
    /// A whole key, such as product:42
    key: String,
}

#[derive(Default, Serialize)]
struct Explanation {
    key: String,
    cache: Option<String>,
    kept: bool,
    why_not: Option<String>,
    rules: Vec<Listing>,
    /// What Redis holds.
    redis: Option<String>,
    expires: Option<Timestamp>,
    last_confirmation: Option<Timestamp>,
    last_error: Option<String>,
    next_refresh: Option<Timestamp>,
    staged: bool,
    accesses_per_second: Option<f32>,
}

#[derive(Serialize)]
struct Listing {
    rule: String,
    phase: Phase,
    paused: bool,
    list: String,
    line: Option<u32>,
}

impl Explain {
    pub async fn run(self, engine: &Engine) -> Result<Answer> {
        let (world, now) = (engine.world(), Timestamp::now());
        let mut explanation = Explanation { key: self.key.clone(), ..Explanation::default() };
        let Some((keeper, id)) = world.resolve(&self.key) else {
            explanation.why_not = Some(why_no_cache(&world, &self.key));
            return Ok(Answer::new(&explanation, false));
        };
        let name = &keeper.cache.name;
        let heat = engine.intake.lock().heat(name).and_then(|heat| {
            heat.hot().iter().enumerate().find(|(_, (hot, _))| *hot == id).map(|(rank, (_, rate))| (rank, *rate))
        });
        for rule in world.plan.rules_of(name) {
            let found = match (&rule.list, world.lists.get(&rule.name)) {
                (ListSource::Hot(hot), _) => heat
                    .filter(|(rank, _)| *rank < hot.top)
                    .map(|(rank, _)| (format!("number {} in the access stats", rank + 1), None)),
                (_, list) => list.and_then(|list| {
                    Some((
                        list.name.clone(),
                        Some(list.ids.line(list.ids.iter().position(|listed| listed == id)?)).filter(|&line| line > 0),
                    ))
                }),
            };
            let paused = engine.pauses().rules.contains(&rule.name) || keeper.station.is_paused();
            explanation.rules.extend(found.map(|(list, line)| Listing {
                rule: rule.name.clone(),
                phase: rule.calendar.phase(now),
                paused,
                list,
                line,
            }));
        }
        explanation.why_not = match () {
            () if explanation.rules.is_empty() => {
                Some(format!("no rule of cache {name} lists it, and it is not among the hot keys that one keeps"))
            }
            () if explanation.rules.iter().all(|listing| !listing.phase.is_active()) => {
                Some("no rule that lists it is active now".into())
            }
            () if !engine.is_daemon() => Some("no daemon is running".into()),
            () => None,
        };

        let report = keeper.agenda().report(&id, time::now());
        let hold = keeper.guard.lock().hold.as_ref().map(|hold| format!("the cache is held: {}", hold.reason));
        let (mut redis, mut expires) = (String::new(), None);
        let describe = |_: &_, presence, at, stored: &[u8]| {
            expires = Some(at).filter(|at| (1..NEVER).contains(at)).map(time::wall);
            redis = match presence {
                Presence::Absent => "nothing".into(),
                Presence::Row => format!("a value of {}", text::bytes(stored.len() as u64)),
                Presence::Marker => "the null marker".into(),
                Presence::Provisional => "a value that is not confirmed yet".into(),
                Presence::Foreign(reason) => format!("a foreign value ({reason})"),
                Presence::Unreachable => "unknown, as its node does not answer".into(),
            } + if at >= NEVER { " with no TTL" } else { "" };
        };
        let looked = keeper.presence(&[id], describe).await;
        let explanation = Explanation {
            cache: Some(name.clone()),
            kept: explanation.why_not.is_none(),
            redis: Some(looked.map_or_else(|error| format!("unknown ({error})"), |()| redis)),
            expires,
            last_confirmation: report.as_ref().and_then(|report| report.confirmed_at).map(time::wall),
            next_refresh: report.as_ref().and_then(|report| report.next_read).map(time::wall),
            staged: report.as_ref().is_some_and(|report| report.staged_for.is_some()),
            last_error: report
                .and_then(|report| report.note)
                .or(hold)
                .or(keeper.failure().map(|failure| failure.to_string())),
            accesses_per_second: heat.map(|(_, rate)| rate),
            ..explanation
        };
        Ok(Answer::new(&explanation, explanation.kept))
    }
}

fn why_no_cache(world: &World, key: &str) -> String {
    let refused = world
        .keepers
        .values()
        .find_map(|keeper| Some((keeper, keeper.space.check(&keeper.cache.key.id_of(key)?).err()?)));
    match refused {
        Some((keeper, cause)) => format!("it fits the key of cache {}; its id {cause}", keeper.cache.name),
        None => format!(
            "it matches no cache's key: {}",
            world.plan.caches.values().map(|cache| cache.key.text()).collect::<Vec<_>>().join(", ")
        ),
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.why_not {
            Some(reason) => writeln!(f, "{} is not kept: {reason}.", self.key)?,
            None => writeln!(f, "{} is kept.", self.key)?,
        }
        let mut line =
            |label: &str, text: Option<String>| text.map_or(Ok(()), |text| writeln!(f, "  {label:14}{text}"));
        line("cache", self.cache.clone())?;
        for Listing { rule, phase, paused, list, line: number } in &self.rules {
            let place = number.map(|number| format!(", line {number}")).unwrap_or_default();
            line(
                "rule",
                Some(format!("{rule} ({}), from {list}{place}", if *paused { "paused" } else { phase.name() })),
            )?;
        }
        line("Redis holds", self.redis.clone())?;
        line("expires", self.expires.map(relative))?;
        line("confirmed", self.last_confirmation.map(relative))?;
        line("next refresh", self.next_refresh.map(relative))?;
        line("staged", self.staged.then(|| "its value for the next edge is loaded".into()))?;
        line("accesses", self.accesses_per_second.map(|rate| text::rate(rate.into())))?;
        line("last error", self.last_error.clone())
    }
}
