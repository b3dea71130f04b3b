//! Loads the files at the start, on SIGHUP and when one is saved: all of them or none.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::Result;

use super::writers::Writers;
use crate::config::{FileVersion, ListSource, Plan, Settings, schedule_paths};
use crate::engine::{Basis, Engine, Severity, Trouble, World};
use crate::problem::Problem;
use crate::time::{self, Millis, SECOND};

const POLL: Millis = 100;
/// Files must rest this long before they are read, so that several saved together are applied together.
const QUIET: Millis = 300;
pub(super) const TOPIC: &str = "reload";

/// Polling these also sees swapped symlinks and network mounts.
type Fingerprint = Vec<(PathBuf, Option<FileVersion>)>;

fn fingerprint(paths: impl IntoIterator<Item = PathBuf>) -> Fingerprint {
    paths.into_iter().map(|path| (path.clone(), FileVersion::of(&path))).collect()
}

pub struct Reloader {
    engine: Arc<Engine>,
    /// Some settings and secrets are read only at the start.
    started_with: (Arc<Settings>, Vec<(&'static str, Option<String>)>),
    progress: tokio::sync::Mutex<Progress>,
    is_requested: AtomicBool,
}

struct Progress {
    loaded: Fingerprint,
    seen: (Fingerprint, Millis),
    /// The whitelists of the last files that parsed, which may not be the ones in force.
    whitelists: Vec<PathBuf>,
    has_good_plan: bool,
    /// A SIGHUP has asked for the sources' secret files to be read again, and no load has been applied since.
    owes_secrets: bool,
    /// A source must answer before the files can be applied.
    retry_at: Option<Millis>,
    writers: Writers,
}

impl Reloader {
    /// Fails only if there is no good plan, in the files or in the state.
    pub async fn start(engine: &Arc<Engine>) -> Result<Arc<Self>> {
        let (loaded, seen, whitelists, has_good_plan, owes_secrets, retry_at) = Default::default();
        let (writers, settings) = (Writers::new(), engine.world().settings.clone());
        let reloader = Arc::new(Self {
            engine: engine.clone(),
            started_with: (settings.clone(), settings.fixed_secrets()),
            progress: Progress { loaded, seen, whitelists, has_good_plan, owes_secrets, retry_at, writers }.into(),
            is_requested: AtomicBool::new(false),
        });
        reloader.load(&mut *reloader.progress.lock().await).await?;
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
        let open =
            fingerprint.iter().find(|(_, version)| version.is_some_and(|version| progress.writers.is_open(version)));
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
                progress.owes_secrets |= self.is_requested.swap(false, Relaxed);
                self.load(&mut progress).await?;
            }
            None => {}
        }
        Ok(())
    }

    fn settings_and_schedules(&self) -> Vec<PathBuf> {
        let settings = &self.engine.world().settings;
        [schedule_paths(&settings.schedules).unwrap_or_default(), vec![settings.document.path.clone()]].concat()
    }

    fn fingerprint(&self, progress: &Progress) -> Fingerprint {
        fingerprint(self.settings_and_schedules().into_iter().chain(progress.whitelists.clone()))
    }

    async fn load(&self, progress: &mut Progress) -> Result<()> {
        let engine = &self.engine;
        let _editing = engine.editing.lock().await;
        let is_first = engine.world().plan.caches.is_empty();
        let prepared = self.prepare(progress).await;
        if !is_first && self.fingerprint(progress) != progress.loaded {
            return Ok(());
        }
        let incomplete = match prepared {
            Ok(world) if world.pending.is_empty() => return self.apply(progress, world, is_first).await,
            incomplete => incomplete,
        };
        progress.retry_at = incomplete.is_ok().then(|| time::now() + SECOND);
        engine.vitals.lock().failed_reloads += u64::from(incomplete.is_err());
        let trouble = incomplete.as_ref().map_or_else(refusal, wait_for_sources);
        if !progress.has_good_plan {
            let stored = if is_first { engine.last_good().await } else { None };
            progress.has_good_plan = stored.is_some();
            engine.install(stored.map_or(incomplete, Ok)?).await?;
        }
        engine.raise(trouble);
        Ok(())
    }

    /// Each file's version is taken before it is read, so that a save during the load is noticed.
    async fn prepare(&self, progress: &mut Progress) -> Result<World> {
        let (current, files) = (self.engine.world().settings.clone(), fingerprint(self.settings_and_schedules()));
        progress.loaded = [files.clone(), fingerprint(progress.whitelists.clone())].concat();
        let settings = Settings::load(&current.document.path)?;
        let is_unchanged = settings.document == current.document && !progress.owes_secrets;
        let settings = if is_unchanged { current } else { Arc::new(settings) };
        let plan = Plan::load(&settings)?;
        let whitelist = |list: &ListSource| if let ListSource::File(path) = list { Some(path.clone()) } else { None };
        progress.whitelists = plan.rules.values().filter_map(|rule| whitelist(&rule.list)).collect();
        progress.loaded = [files, fingerprint(progress.whitelists.clone())].concat();
        progress.loaded.iter().for_each(|(path, _)| progress.writers.watch(path));
        self.engine.prepare(settings, plan, Basis::Files).await
    }

    /// The first setting or secret that has changed, and that only a restart can apply.
    fn needs_restart(&self, new: &Settings) -> Option<String> {
        let (settings, secrets) = &self.started_with;
        let rotated = || secrets.iter().zip(new.fixed_secrets()).find(|(old, new)| *old != new);
        let setting = settings.fixed_difference(new).map(str::to_owned);
        setting.or_else(|| rotated().map(|((table, _), _)| format!("a secret of [{table}]")))
    }

    async fn apply(&self, progress: &mut Progress, world: World, is_first: bool) -> Result<()> {
        let engine = &self.engine;
        engine.clear("restart");
        if let Some(setting) = self.needs_restart(&world.settings) {
            let message = format!("{setting} has changed, and is read only at the start");
            engine.raise(Trouble::warning("restart", message, "Restart keepwarm to apply it"));
        }
        engine.install(world).await?;
        (progress.has_good_plan, progress.owes_secrets, progress.retry_at) = (true, false, None);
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

fn refusal(error: &anyhow::Error) -> Trouble {
    let (cause, remedy) = match error.downcast_ref::<Problem>() {
        Some(problem) => (problem.to_string(), "The last good plan stays in force"),
        None => (format!("{error:#}"), "Send SIGHUP to try again"),
    };
    Trouble::error(TOPIC, format!("the files were not applied: {cause}"), remedy)
}

fn wait_for_sources(world: &World) -> Trouble {
    let waits = world.pending.keys().filter_map(|cache| Some(world.keeper(cache).err()?.to_string()));
    let remedy = "Check the source's url, and that it is up; keepwarm keeps trying";
    Trouble::error(TOPIC, waits.collect::<Vec<_>>().join("; "), remedy)
}
