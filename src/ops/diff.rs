//! `keepwarm diff`

use std::fmt;

use anyhow::Result;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::text::{count, number};
use super::{Answer, chosen_rules, ids_of};
use crate::cache::{Keys, Scan};
use crate::calendar::parse_time;
use crate::engine::Engine;
use crate::key::Id;
use crate::refresh::{Keeper, Reader, Verdict};
use crate::value::{Difference, preview};

/// How many listed ids, and how many steps of a SCAN, are tried in the search for live keys.
const LISTED_TRIED: usize = 50_000;
const SCAN_STEPS: usize = 400;
const SHOWN: usize = 3;

#[derive(Debug, clap::Args, Serialize, Deserialize)]
pub struct Diff {
    /// The rules [default: all that have not ended]
    rules: Vec<String>,
    /// Show the values as of this time, in the rule's zone, for queries with :now
    #[arg(long, value_name = "TIME")]
    at: Option<String>,
    /// How many live keys of each rule to compare
    #[arg(long, default_value_t = 100, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=100_000))]
    sample: u32,
}

#[derive(Serialize)]
struct Comparisons {
    rules: Vec<Comparison>,
}

#[derive(Default, Serialize)]
struct Comparison {
    rule: String,
    template: String,
    same: usize,
    differing: usize,
    foreign: usize,
    /// When no live key matches the template: some that Redis does hold.
    other_keys: Option<Vec<String>>,
    fields: Vec<FieldDifference>,
    /// Each of these is a key and some text.
    foreign_examples: Vec<(String, String)>,
    failures: Vec<(String, String)>,
    would_write: Vec<(String, String)>,
}

#[derive(Serialize)]
struct FieldDifference {
    keys: usize,
    example: String,
    #[serde(flatten)]
    difference: Difference,
}

impl Diff {
    pub async fn run(self, engine: &Engine) -> Result<Answer> {
        let (world, now) = (engine.world(), Timestamp::now());
        let mut rules = Vec::new();
        for rule in chosen_rules(&world, &self.rules, |rule| rule.calendar.window(now).is_some())? {
            let keeper = world.keeper(&rule.cache.name)?;
            let zone =
                if rule.calendar.has_zone { Some(&rule.calendar.zone) } else { rule.cache.style.source_zone.as_ref() };
            let at = self.at.as_ref().map(|text| parse_time(text, zone)).transpose();
            let at =
                at.map_err(|(cause, _)| anyhow::anyhow!("--at: {cause}. Write it as \"2027-11-11 00:00+08:00\""))?;
            let listed: Vec<Id> =
                ids_of(engine, &world, &rule).unwrap_or_default().sample(LISTED_TRIED).map(Id::from).collect();
            let (live, absent) = find_live(keeper, listed, self.sample as usize).await?;
            let mut comparison =
                Comparison { rule: rule.name.clone(), template: rule.cache.key.text().into(), ..Comparison::default() };
            if live.is_empty() {
                let others = engine.redis.scan(&mut Scan::new("*")).await.unwrap_or_default();
                comparison.other_keys =
                    Some(others.into_iter().filter(|key| !key.starts_with("keepwarm:")).take(5).collect());
            }
            let ids = [live, absent].concat();
            for (id, finding) in
                ids.iter().zip(keeper.inspect(&mut Reader::new(&keeper.station), &ids, at.unwrap_or(now)).await?)
            {
                let value = finding.value.map_or("nothing, as there is no such row".into(), |value| {
                    preview(&value) + if finding.row.is_some() { "" } else { " (the null marker)" }
                });
                comparison.add(rule.cache.key.render(id), finding.verdict, value);
            }
            comparison.fields.sort_by_key(|field| std::cmp::Reverse(field.keys));
            rules.push(comparison);
        }
        let is_yes = rules.iter().all(|rule| rule.foreign == 0 && rule.failures.is_empty());
        Ok(Answer::new(&Comparisons { rules }, is_yes))
    }
}

/// Up to `wanted` ids whose keys are live, listed ones if there are any, and a few listed ones that are absent.
async fn find_live(keeper: &Keeper, listed: Vec<Id>, wanted: usize) -> Result<(Vec<Id>, Vec<Id>)> {
    let expiries = keeper.redis.expiries(&Keys::render(&keeper.cache.key, &listed).all()).await?;
    let (mut live, mut absent) = (Vec::new(), Vec::new());
    for (id, expiry) in listed.into_iter().zip(expiries) {
        if expiry.is_some_and(|expiry| !expiry.is_absent()) {
            live.push(id)
        } else {
            absent.extend((absent.len() < SHOWN).then_some(id))
        }
    }
    let mut scan = Scan::new(&keeper.cache.key.glob());
    for _ in 0..if live.is_empty() { SCAN_STEPS } else { 0 } {
        // A server that forbids SCAN simply shows no other keys.
        let Ok(keys) = keeper.redis.scan(&mut scan).await else { break };
        live.extend(keys.iter().filter_map(|key| keeper.space.id_of(key)));
        if scan.is_done() || live.len() >= wanted {
            break;
        }
    }
    let step = live.len().div_ceil(wanted).max(1);
    Ok((live.into_iter().step_by(step).collect(), absent))
}

impl Comparison {
    fn add(&mut self, key: String, verdict: Verdict, value: String) {
        let differences = match verdict {
            Verdict::Absent => return self.would_write.push((key, value)),
            Verdict::Failed(reason) => return self.failures.push((key, reason)),
            Verdict::Same => {
                self.same += 1;
                return;
            }
            Verdict::Differs(differences) => {
                self.differing += 1;
                differences
            }
            Verdict::Foreign(reason, differences) => {
                self.foreign += 1;
                self.foreign_examples.extend((self.foreign <= SHOWN).then(|| (key.clone(), reason)));
                differences
            }
        };
        for difference in differences {
            match self.fields.iter().position(|known| {
                (&known.difference.field, &known.difference.kind) == (&difference.field, &difference.kind)
            }) {
                Some(index) => self.fields[index].keys += 1,
                None if self.fields.len() < 40 => {
                    self.fields.push(FieldDifference { keys: 1, example: key.clone(), difference })
                }
                None => {}
            }
        }
    }
}

impl fmt::Display for Comparisons {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for rule in &self.rules {
            let Comparison { same, differing, foreign, .. } = *rule;
            match &rule.other_keys {
                None => writeln!(
                    f,
                    "{}: of {}, {} the same, {} differ and {} foreign.",
                    rule.rule,
                    count(same + differing + foreign, "live key"),
                    number(same),
                    number(differing),
                    number(foreign)
                )?,
                Some(others) => {
                    writeln!(
                        f,
                        "{}: no live key matches {}, so nothing shows that the application uses this key and format.",
                        rule.rule, rule.template
                    )?;
                    writeln!(
                        f,
                        "  {}",
                        if others.is_empty() {
                            "Redis holds no other keys.".into()
                        } else {
                            format!("Redis holds keys such as {}", others.join(", "))
                        }
                    )?;
                }
            }
            for FieldDifference { keys, example, difference } in &rule.fields {
                let field = if difference.field.is_empty() { "the whole value" } else { &difference.field };
                writeln!(f, "  {field}: {} in {}, such as {example}", difference.kind, count(*keys, "key"))?;
                writeln!(f, "    Redis     {}", difference.redis.as_deref().unwrap_or("(no such field)"))?;
                writeln!(f, "    keepwarm  {}", difference.source.as_deref().unwrap_or("(no such field)"))?;
            }
            rule.foreign_examples
                .iter()
                .try_for_each(|(key, reason)| writeln!(f, "  {key} is foreign, and would be left: {reason}"))?;
            rule.failures
                .iter()
                .take(SHOWN)
                .try_for_each(|(key, reason)| writeln!(f, "  {key} cannot be built: {reason}"))?;
            rule.would_write
                .iter()
                .try_for_each(|(key, value)| writeln!(f, "  {key} is absent, and would get {value}"))?;
        }
        writeln!(f, "Nothing was written.")
    }
}
