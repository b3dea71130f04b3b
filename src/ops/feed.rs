//! `keepwarm feed`

use std::fmt;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use hashbrown::HashSet;
use serde::{Deserialize, Serialize};

use super::Answer;
use super::text::{count, number};
use crate::config::{ListSource, Rule};
use crate::engine::{Engine, List};
use crate::key::{self, KeySpace};
use crate::problem::Problem;
use crate::state;
use crate::whitelist::{self, IdList, ListBuilder};

#[derive(Debug, clap::Args, Serialize, Deserialize)]
pub struct Feed {
    /// A rule with no list of its own
    rule: String,
    /// A text, CSV, TSV, JSON or xlsx file of ids or keys, or - for stdin
    #[arg(required_unless_present = "undo")]
    file: Option<PathBuf>,
    /// Append to the list, and remove nothing
    #[arg(long)]
    add: bool,
    /// Return to the previous version
    #[arg(long, conflicts_with_all = ["file", "add", "column"])]
    undo: bool,
    /// Only show what would change
    #[arg(long)]
    dry_run: bool,
    /// Allow removing over half of the list
    #[arg(long)]
    force: bool,
    /// The column that holds the ids [default: the rule's]
    #[arg(long, value_name = "NAME")]
    column: Vec<String>,
    /// The file's bytes in base64. The daemon may not be allowed to read the operator's files.
    #[arg(skip)]
    contents: String,
}

#[derive(Serialize)]
struct Fed {
    rule: String,
    version: i64,
    ids: usize,
    added: Changes,
    removed: Changes,
    outcome: Outcome,
    daemon_running: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Outcome {
    Stored,
    Unchanged,
    DryRun,
    Refused,
}

#[derive(Serialize)]
struct Changes {
    count: usize,
    examples: Vec<String>,
}

impl Changes {
    /// The ids of `list` that `other` lacks.
    fn between(list: &IdList, other: &IdList) -> Self {
        let other: HashSet<&str> = other.iter().collect();
        let changed = || list.iter().filter(|id| !other.contains(id));
        Self { count: changed().count(), examples: changed().take(8).map(key::show).collect() }
    }
}

impl Feed {
    pub fn attach_file(&mut self) -> Result<(), Problem> {
        let Some(path) = &mut self.file else { return Ok(()) };
        let is_stdin = path.as_os_str() == "-";
        if is_stdin {
            *path = "stdin".into();
        }
        self.contents = BASE64_STANDARD.encode(if is_stdin {
            whitelist::read_stream(path, std::io::stdin())?
        } else {
            whitelist::read_bytes(path)?
        });
        Ok(())
    }

    pub async fn run(self, engine: &Engine) -> Result<Answer> {
        let _editing = engine.editing.lock().await;
        let world = engine.world();
        let rule = world.rule(&self.rule)?;
        ensure!(
            rule.list == ListSource::Fed,
            "rule {} has a list of its own in {}. Edit that, or remove it from the rule to feed it",
            rule.name,
            rule.place.file().display()
        );
        let keeper = world.keeper(&rule.cache.name)?;
        let (version, current) =
            engine.state.feed(&rule.name, 0).await?.map_or((0, IdList::default()), |feed| (feed.version, feed.ids));
        let next = self.next_version(engine, rule, &keeper.space, version, &current).await?;
        let (added, removed) = tokio::task::block_in_place(|| {
            (Changes::between(&next.ids, &current), Changes::between(&current, &next.ids))
        });
        let outcome = match () {
            () if version > 0 && !self.undo && next.ids.digest() == current.digest() => Outcome::Unchanged,
            () if self.dry_run => Outcome::DryRun,
            () if removed.count * 2 > current.len() && !self.force && !self.undo => Outcome::Refused,
            () => Outcome::Stored,
        };
        if outcome == Outcome::Stored {
            engine
                .state
                .set_feed(&rule.name, &next)
                .await
                .context("the list was not stored, and the last one stays in force")?;
            if engine.is_daemon() {
                engine.set_list(
                    &rule.name,
                    tokio::task::block_in_place(|| {
                        List::fed(rule, &keeper.space, &next, keeper.station.budget.limits())
                    }),
                );
                tracing::info!(
                    rule = rule.name,
                    version = next.version,
                    added = added.count,
                    removed = removed.count,
                    "fed"
                );
            }
        }
        let version = if outcome == Outcome::Stored { next.version } else { version };
        Ok(Answer::new(
            &Fed {
                rule: self.rule,
                version,
                ids: next.ids.len(),
                added,
                removed,
                outcome,
                daemon_running: engine.is_daemon(),
            },
            outcome != Outcome::Refused,
        ))
    }

    async fn next_version(
        &self,
        engine: &Engine,
        rule: &Rule,
        space: &KeySpace,
        version: i64,
        current: &IdList,
    ) -> Result<state::Feed> {
        let Some(path) = &self.file else {
            let earlier = engine.state.feed(&rule.name, 1).await?;
            let earlier = earlier.with_context(|| format!("rule {} has no earlier version to return to", rule.name))?;
            return match earlier.ids.first_misfit(space) {
                Some(misfit) => {
                    bail!("version {} no longer fits the cache's key: {misfit}. Feed a file instead", earlier.version)
                }
                None => Ok(earlier),
            };
        };
        let columns = if self.column.is_empty() { &rule.reading.columns } else { &self.column }.clone();
        let (reading, bytes) =
            (whitelist::Reading { columns, ..rule.reading.clone() }, BASE64_STANDARD.decode(&self.contents)?);
        let ids = tokio::task::block_in_place(|| whitelist::parse(path, &bytes, &reading, space))?;
        let remedy = "Check the file; to feed an empty list, set allow_empty = true on the rule";
        ensure!(rule.admits(&ids), Problem::new(path, None, "it holds no ids", remedy));
        let file = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        Ok(state::Feed { version: version + 1, file, ids: if self.add { joined(current, &ids)? } else { ids } })
    }
}

fn joined(first: &IdList, second: &IdList) -> Result<IdList> {
    let mut list = ListBuilder::default();
    for part in [first, second] {
        for (index, id) in part.iter().enumerate() {
            list.push(id, part.line(index))?;
        }
    }
    Ok(list.finish()?)
}

impl fmt::Display for Fed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "{}: {}, {} added, {} removed.",
            self.rule,
            count(self.ids, "id"),
            number(self.added.count),
            number(self.removed.count)
        )?;
        for (sign, changes) in
            [('+', &self.added), ('-', &self.removed)].into_iter().filter(|(_, changes)| changes.count > 0)
        {
            writeln!(
                f,
                "  {sign} {}{}",
                changes.examples.join("  "),
                if changes.count > changes.examples.len() { "  …" } else { "" }
            )?;
        }
        match (self.outcome, self.daemon_running) {
            (Outcome::Stored, true) => {
                writeln!(f, "Version {} is stored, and the running daemon has it.", self.version)
            }
            (Outcome::Stored, false) => writeln!(
                f,
                "Version {} is stored. No daemon is running; it takes effect when one starts.",
                self.version
            ),
            (Outcome::Unchanged, _) => writeln!(f, "This is version {}, which is already in force.", self.version),
            (Outcome::Refused, _) => writeln!(
                f,
                "Not stored: it removes over half of the list. Use --add to append, or --force if that is meant."
            ),
            (Outcome::DryRun, _) => writeln!(f, "Dry run: nothing was stored."),
        }
    }
}
