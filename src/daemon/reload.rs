//! Loads the files at the start, on SIGHUP and when one is saved: all of them or none.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::Result;
use notify::event::{AccessKind, AccessMode, ModifyKind};
use notify::{EventKind, RecommendedWatcher, RecursiveMode, Watcher};
use parking_lot::Mutex;

use crate::config::{FileVersion, ListSource, Plan, Settings, schedule_paths};
use crate::engine::{Basis, Engine, Severity, Trouble, World};
use crate::problem::Problem;
use crate::time::{self, MINUTE, Millis, SECOND};

const POLL: Millis = 100;
/// Files must rest this long before they are read, so that several saved together are applied together.
const QUIET: Millis = 300;
const TOPIC: &str = "reload";

/// Polling these also sees swapped symlinks and network mounts.
type Fingerprint = Vec<(PathBuf, Option<FileVersion>)>;

pub struct Reloader {
    engine: Arc<Engine>,
    /// Some settings are read only at the start.
    started_with: Arc<Settings>,
    progress: tokio::sync::Mutex<Progress>,
    is_requested: AtomicBool,
    /// Files that have been written to and not closed yet, by inode, with the time of the last write.
    being_written: Arc<Mutex<HashMap<u64, Millis>>>,
}

struct Progress {
    loaded: Fingerprint,
    seen: (Fingerprint, Millis),
    /// The whitelists of the last files that parsed, which may not be the ones in force.
    whitelists: Vec<PathBuf>,
    has_good_plan: bool,
    /// A source must answer before the files can be applied.
    retry_at: Option<Millis>,
    watcher: Option<RecommendedWatcher>,
    watched: BTreeSet<PathBuf>,
}

impl Reloader {
    /// Fails only if there is no good plan, in the files or in the state.
    pub async fn start(engine: &Arc<Engine>) -> Result<Arc<Self>> {
        let being_written: Arc<Mutex<HashMap<u64, Millis>>> = Arc::default();
        let writes = being_written.clone();
        let watcher = notify::recommended_watcher(move |event: notify::Result<notify::Event>| {
            let Ok(event) = event else { return };
            for inode in event.paths.iter().filter_map(|path| Some(FileVersion::of(path)?.inode)) {
                match event.kind {
                    EventKind::Modify(ModifyKind::Data(_)) => drop(writes.lock().insert(inode, time::now())),
                    EventKind::Access(AccessKind::Close(AccessMode::Write)) => drop(writes.lock().remove(&inode)),
                    _ => {}
                }
            }
        });
        let watcher = watcher
            .inspect_err(|error| tracing::warn!("files that are still open for writing will not be noticed: {error}"))
            .ok();
        let (loaded, seen, whitelists, has_good_plan, retry_at, watched) = Default::default();
        let progress = Progress { loaded, seen, whitelists, has_good_plan, retry_at, watcher, watched }.into();
        let reloader = Arc::new(Self {
            engine: engine.clone(),
            started_with: engine.world().settings.clone(),
            progress,
            is_requested: AtomicBool::new(false),
            being_written,
        });
        reloader.load(&mut *reloader.progress.lock().await, false).await?;
        Ok(reloader)
    }

    pub fn request(&self) {
        self.is_requested.store(true, Relaxed);
    }

    pub async fn watch(self: Arc<Self>) -> Result<()> {
        loop {
            time::sleep(POLL).await;
            self.poll().await?;
        }
    }

    /// Waits until files that were just saved have been applied, so that a command sees them.
    pub async fn settle(&self) {
        for _ in 0..20 {
            let progress = self.progress.lock().await;
            if self.fingerprint(&progress) == progress.loaded && !self.is_requested.load(Relaxed) {
                return;
            }
            drop(progress);
            time::sleep(POLL).await;
        }
    }

    async fn poll(&self) -> Result<()> {
        let (mut progress, now) = (self.progress.lock().await, time::now());
        let fingerprint = self.fingerprint(&progress);
        if fingerprint != progress.seen.0 {
            progress.seen = (fingerprint.clone(), now);
        }
        let is_wanted = fingerprint != progress.loaded
            || self.is_requested.load(Relaxed)
            || progress.retry_at.is_some_and(|at| at <= now);
        let open = {
            let mut being_written = self.being_written.lock();
            being_written.retain(|_, at| now - *at < 10 * MINUTE);
            fingerprint
                .iter()
                .find(|(_, version)| version.is_some_and(|version| being_written.contains_key(&version.inode)))
        };
        match open.filter(|_| is_wanted) {
            Some((path, _)) if now - progress.seen.1 > SECOND => {
                self.engine.raise(Trouble::warning(
                    "writing",
                    format!("{} is still open for writing, so the reload waits", path.display()),
                    "Let its writer finish",
                ));
            }
            Some(_) => {}
            None if is_wanted && now - progress.seen.1 >= QUIET => {
                self.engine.clear("writing");
                self.load(&mut progress, self.is_requested.swap(false, Relaxed)).await?;
            }
            None => {}
        }
        Ok(())
    }

    fn fingerprint(&self, progress: &Progress) -> Fingerprint {
        let settings = &self.engine.world().settings;
        let paths = schedule_paths(&settings.schedules)
            .unwrap_or_default()
            .into_iter()
            .chain([settings.document.path.clone()])
            .chain(progress.whitelists.clone());

        paths.map(|path| (path.clone(), FileVersion::of(&path))).collect()
    }

    /// `renew_secrets` reads the secret files again, even if `keepwarm.toml` is the same.
    async fn load(&self, progress: &mut Progress, renew_secrets: bool) -> Result<()> {
        let engine = &self.engine;
        let _editing = engine.editing.lock().await;
        let is_first = engine.world().plan.caches.is_empty();
        let prepared = self.prepare(progress, renew_secrets).await;
        if !is_first && self.fingerprint(progress) != progress.loaded {
            return Ok(());
        }
        let failure = match prepared {
            Ok(world) if world.pending.is_empty() => return self.apply(progress, world, is_first).await,
            incomplete => incomplete,
        };
        progress.retry_at = failure.is_ok().then(|| time::now() + SECOND);
        engine.vitals.lock().failed_reloads += u64::from(failure.is_err());
        let trouble = match &failure {
            Ok(world) => {
                let waits =
                    world.pending.keys().filter_map(|cache| world.keeper(cache).err()).map(|error| error.to_string());
                Trouble::error(
                    TOPIC,
                    waits.collect::<Vec<_>>().join("; "),
                    "Check the source's url, and that it is up; keepwarm keeps trying",
                )
            }
            Err(error) => match error.downcast_ref::<Problem>() {
                Some(problem) => Trouble::error(
                    TOPIC,
                    format!("the files were not applied: {problem}"),
                    "The last good plan stays in force",
                ),
                None => {
                    Trouble::error(TOPIC, format!("the files were not applied: {error:#}"), "Send SIGHUP to try again")
                }
            },
        };
        if !progress.has_good_plan {
            let stored = if is_first { engine.last_good().await } else { None };
            progress.has_good_plan = stored.is_some();
            engine
                .install(match stored {
                    Some(world) => world,
                    None => failure?,
                })
                .await?;
        }
        engine.raise(trouble);
        Ok(())
    }

    async fn prepare(&self, progress: &mut Progress, renew_secrets: bool) -> Result<World> {
        let current = self.engine.world().settings.clone();
        progress.loaded = self.fingerprint(progress);
        let settings = Settings::load(&current.document.path)?;
        let settings =
            if settings.document == current.document && !renew_secrets { current } else { Arc::new(settings) };
        let plan = Plan::load(&settings)?;
        let known = progress.loaded.len() - progress.whitelists.len();
        progress.whitelists = plan
            .rules
            .values()
            .filter_map(|rule| if let ListSource::File(path) = &rule.list { Some(path.clone()) } else { None })
            .collect();
        let lists = self.fingerprint(progress).into_iter().rev().take(progress.whitelists.len()).rev();
        progress.loaded.splice(known.., lists);
        for folder in progress
            .loaded
            .iter()
            .filter_map(|(path, _)| path.canonicalize().as_ref().unwrap_or(path).parent().map(Path::to_owned))
        {
            if !progress.watched.contains(&folder)
                && progress
                    .watcher
                    .as_mut()
                    .is_some_and(|watcher| watcher.watch(&folder, RecursiveMode::NonRecursive).is_ok())
            {
                progress.watched.insert(folder);
            }
        }
        self.engine.prepare(settings, plan, Basis::Files).await
    }

    async fn apply(&self, progress: &mut Progress, world: World, is_first: bool) -> Result<()> {
        let engine = &self.engine;
        engine.clear("restart");
        if let Some(setting) = self.started_with.fixed_difference(&world.settings) {
            engine.raise(Trouble::warning(
                "restart",
                format!("{setting} has changed, and is read only at the start"),
                "Restart keepwarm to apply it",
            ));
        }
        engine.install(world).await?;
        (progress.has_good_plan, progress.retry_at) = (true, None);
        engine.clear(TOPIC);
        let world = engine.world();
        engine.report(
            "storing the plan",
            Severity::Error,
            engine.save_plan(&world).await,
            "Free some disk space, and send SIGHUP",
        );
        if !is_first {
            engine.vitals.lock().reloads += 1;
            tracing::info!(caches = world.plan.caches.len(), rules = world.plan.rules.len(), "reloaded");
        }
        Ok(())
    }
}
