//! `keepwarm check`

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, ensure};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::forecast::Forecast;
use super::text::{count, percent, rate};
use super::{Answer, chosen_rules};
use crate::cache::Redis;
use crate::calendar::Phase;
use crate::config::{ListSource, Plan, Rule, Settings, StatsInput};
use crate::engine::{Basis, Engine, World, known_shape, offline_list};
use crate::key::KeySpace;
use crate::refresh::{Limits, Reader};
use crate::source::{Lag, Source};
use crate::state::State;
use crate::time;

#[derive(Debug, clap::Args, Serialize, Deserialize)]
pub struct Check {
    /// Read only the files and lists, and connect to nothing
    #[arg(long)]
    pub offline: bool,
    #[arg(skip)]
    pub config: PathBuf,
}

#[derive(Default, Serialize)]
struct Checked {
    ok: Vec<String>,
    warnings: Vec<String>,
    errors: Vec<String>,
}

impl Checked {
    fn answer(&self) -> Answer {
        Answer::new(self, self.errors.is_empty())
    }

    fn files(plan: &Plan) -> Self {
        let counts =
            [(plan.documents.len(), "schedule file"), (plan.caches.len(), "cache"), (plan.rules.len(), "rule")];
        let interpolated = plan.caches.values().filter(|cache| cache.key.text().contains("${"));
        let warning = |cache: &Arc<crate::config::Cache>| {
            format!("the keys of cache {} will contain a $. A placeholder is {{id}}, not ${{id}}", cache.name)
        };
        Self {
            ok: vec![counts.map(|(number, noun)| count(number, noun)).join(", ")],
            warnings: interpolated.map(warning).collect(),
            errors: Vec::new(),
        }
    }

    fn rule(&mut self, rule: &Rule, ids: Option<usize>) {
        let (name, phase) = (&rule.name, rule.calendar.phase(Timestamp::now()));
        match (ids, &rule.list) {
            _ if phase == Phase::Ended => {
                self.warnings.push(format!("rule {name} has ended. Check its dates, or remove it"))
            }
            (Some(0), _) if !rule.allow_empty => self.warnings.push(format!("rule {name} has no ids. Check its list")),
            (Some(ids), _) => self.ok.push(format!("rule {name}: {}", count(ids, "id"))),
            (None, ListSource::Fed) => {
                self.warnings.push(format!("rule {name} has no list yet. Run `keepwarm feed {name} FILE`"))
            }
            (None, _) => {}
        }
        if phase == Phase::Waiting && rule.calendar.lead == 0 {
            self.warnings
                .push(format!("rule {name} has no lead, so warming starts only when it opens. Add lead = \"30m\""));
        }
    }
}

/// It needs no lock and no daemon, and writes nothing.
pub async fn check_offline(settings: &Settings) -> Result<Answer> {
    let (plan, state) = (Plan::load(settings)?, State::peek(&settings.state_dir).await);
    let mut checked = Checked::files(&plan);
    // A secret that this user cannot read may still be readable by the service.
    let mut unless_secret = |result: Result<(), crate::problem::Problem>| match result {
        Err(problem)
            if problem.file != settings.document.path
                && plan.documents.iter().all(|document| document.path != problem.file) =>
        {
            checked.warnings.push(format!("not checked: {}", problem.to_string().trim_end_matches('.')));
            Ok(())
        }
        result => result,
    };
    unless_secret(Redis::new(&settings.redis).map(drop))?;
    for (name, source) in &settings.sources {
        unless_secret(Source::new(source).and_then(|source| {
            Limits::of(&source)?;
            plan.caches.values().filter(|cache| cache.source == *name).try_for_each(|cache| source.admit(cache))
        }))?;
    }
    for rule in plan.rules.values() {
        let shape = if let Some(state) = &state { known_shape(state, &rule.cache).await } else { None };
        let space = shape.map_or_else(|| KeySpace::untyped(&rule.cache.key), |shape| shape.key_space(&rule.cache.key));
        let has_ended = rule.calendar.phase(Timestamp::now()) == Phase::Ended;
        checked.rule(
            rule,
            if has_ended { None } else { offline_list(rule, &space, state.as_ref()).await?.map(|ids| ids.len()) },
        );
    }
    Ok(checked.answer())
}

impl Check {
    /// Checks the files as they are on disk, and not the plan in force, but within the budgets in force.
    pub async fn run(self, engine: &Engine) -> Result<Answer> {
        let path = engine.world().settings.document.path.clone();
        let remedy = "Use `check --offline`, or give this file a state_dir of its own";
        ensure!(
            path.canonicalize().ok() == self.config.canonicalize().ok(),
            "the daemon that has this state folder runs from {}. {remedy}",
            path.display()
        );
        let settings = Arc::new(Settings::load(&path)?);
        let world = engine.prepare(settings.clone(), Plan::load(&settings)?, Basis::Fresh).await?;
        let mut checked = Checked::files(&world.plan);
        let has_redis = check_redis(&Redis::new(&settings.redis)?, &mut checked).await;
        if let Some(http) = settings.http.as_ref().filter(|_| !engine.is_daemon())
            && let Err(error) = std::net::TcpListener::bind(http.listen)
        {
            checked
                .warnings
                .push(format!("the daemon could not listen on {}: {error}. Choose another under [http]", http.listen));
        }
        for name in world.sources.keys() {
            check_source(&world, name, &mut checked).await;
        }
        check_stats_queries(&world, &mut checked).await;
        let now = Timestamp::now();
        let rules = chosen_rules(&world, &[], |rule| world.keepers.contains_key(&rule.cache.name))?;
        rules.iter().for_each(|rule| checked.rule(rule, world.lists.get(&rule.name).map(|list| list.ids.len())));
        let forecast = match Forecast::sample(&world, if has_redis { &rules } else { &[] }, 100).await {
            Ok(forecast) => forecast,
            Err(error) => {
                checked.errors.push(format!("{error:#}"));
                return Ok(checked.answer());
            }
        };
        for rule in &rules {
            // An open window's lead is past, so the next window is judged too.
            let loads: Vec<_> =
                rule.calendar.coming(now).take(2).map(|window| forecast.load(rule, window, now)).collect();
            match loads.iter().find(|load| !load.shortfalls.is_empty()).or(loads.first()) {
                Some(load) if load.shortfalls.is_empty() => {
                    checked.ok.push(format!(
                        "rule {}: with it, source {} needs {} of a budget of {}",
                        rule.name,
                        rule.cache.source,
                        rate(load.source_rate),
                        rate(load.budget as f64)
                    ));
                }
                load => checked.errors.extend(load.into_iter().flat_map(|load| load.shortfalls.clone())),
            }
            let Some(sample) = forecast.samples.get(rule.name.as_str()) else { continue };
            if let Some((key, reason)) = sample.failures.first() {
                let list =
                    if sample.failures.len() * 2 > sample.size { &mut checked.errors } else { &mut checked.warnings };
                list.push(format!(
                    "rule {}: {} of {} sampled keys cannot be built, such as {key}: {reason}",
                    rule.name,
                    sample.failures.len(),
                    sample.size
                ));
            }
            if sample.missing_share > rule.max_missing {
                checked.warnings.push(format!(
                    "rule {}: {} of the sampled ids have no row. Check the list's column and the source's database",
                    rule.name,
                    percent(sample.missing_share)
                ));
            }
            if sample.foreign > 0 {
                checked.warnings.push(format!(
                    "rule {0}: {1} of {2} sampled live values are foreign. Run `keepwarm diff {0}`",
                    rule.name, sample.foreign, sample.live
                ));
            }
        }
        Ok(checked.answer())
    }
}

async fn check_redis(redis: &Redis, checked: &mut Checked) -> bool {
    if let Err(error) = redis.ping().await {
        checked.errors.push(format!("Redis: {error}. Check that it is up, and [redis] in keepwarm.toml"));
        return false;
    }
    match redis.info().await {
        Ok(info) if info.is_replica => {
            checked.errors.push("Redis is a read-only replica. Point [redis] at the master".into())
        }
        Ok(info) if info.is_too_old() => {
            checked.errors.push(format!("{} is too old. keepwarm needs 6.2 or later", info.server))
        }
        Ok(info) => checked.ok.push(format!("{}, {}", info.server, count(info.masters, "master"))),
        Err(error) => {
            checked.warnings.push(format!("Redis refuses INFO, so its memory and hit ratio are unknown: {error}"))
        }
    }
    true
}

async fn check_source(world: &World, name: &str, checked: &mut Checked) {
    let supply = &world.sources[name];
    let caches = || world.plan.caches.values().filter(|cache| cache.source == name);
    let lag = match caches().find_map(|cache| world.pending.get(&cache.name)) {
        Some(error) => Err(error.clone()),
        None => Reader::on(&supply.station, supply.source.clone()).measure_lag().await,
    };
    match lag {
        Err(error) => {
            checked.errors.push(format!("source {name}: {error}. Check that it is up, its url, and the user's grants"))
        }
        Ok(Lag::Primary) => checked.ok.push(format!("source {name}")),
        Ok(Lag::Unknown(remedy)) => {
            checked.warnings.push(format!("source {name} may be a replica, and its lag cannot be measured. {remedy}"))
        }
        Ok(Lag::Behind(lag)) if caches().any(|cache| lag > cache.timing.settle) => {
            checked.warnings.push(format!(
                "source {name}: {}, so for now TTLs would only be extended",
                crate::refresh::Failure::Lagging(lag)
            ));
        }
        Ok(Lag::Behind(lag)) => checked.ok.push(format!("source {name} is a replica, {} behind", time::human(lag))),
    }
}

async fn check_stats_queries(world: &World, checked: &mut Checked) {
    for (name, stats) in &world.settings.stats {
        let StatsInput::Query { source, query } = &stats.input else { continue };
        let supply = &world.sources[source];
        if let Err(error) = Reader::on(&supply.station, supply.source.clone()).describe(query, &[]).await {
            checked.errors.push(format!("the query of stats {name}: {error}"));
        }
    }
}

impl fmt::Display for Checked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (label, lines) in [("ok", &self.ok), ("WARNING", &self.warnings), ("ERROR", &self.errors)] {
            lines.iter().try_for_each(|line| writeln!(f, "{label:8}{line}"))?;
        }
        Ok(())
    }
}
