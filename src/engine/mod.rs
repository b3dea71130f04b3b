//! The plan at run time: a keeper for each cache and a station for each source.
//!
//! The daemon runs an engine that keeps keys unasked. A one-shot command runs one that only serves its errands, so both
//! share one loader, one pass and one budget.

mod install;
mod list;
mod lists;
mod load;
mod persist;
mod terms;
mod trouble;
mod vitals;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Result, bail};
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::cache::Redis;
use crate::config::{Plan, Rule, Settings};
use crate::key::Id;
use crate::refresh::{Keeper, Limits, Station};
use crate::source::{Source, SourceError};
use crate::state::{Folder, State, Topic};
use crate::stats::Intake;
use crate::time::{self, Millis};
pub use list::List;
pub use lists::offline_list;
pub use load::{Basis, known_shape};
pub use terms::terms;
pub use trouble::{Severity, Trouble};
pub use vitals::{Dip, Event, History, Sample, Vitals, remember};

/// Everything that one load of the files produced. A reload swaps it whole.
#[derive(Clone)]
pub struct World {
    pub settings: Arc<Settings>,
    pub plan: Arc<Plan>,
    pub sources: BTreeMap<String, Supply>,
    pub keepers: BTreeMap<String, Arc<Keeper>>,
    /// Caches that cannot start until their source has described their query.
    pub pending: BTreeMap<String, SourceError>,
    /// By rule. Hot rules, ended rules and rules that wait for a feed have none.
    pub lists: BTreeMap<String, Arc<List>>,
}

#[derive(Clone)]
pub struct Supply {
    pub source: Arc<Source>,
    pub limits: Limits,
    pub station: Arc<Station>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pauses {
    pub rules: BTreeSet<String>,
    pub sources: BTreeSet<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    /// A command that runs with no daemon.
    OneShot,
    /// A daemon that has not reached Redis yet.
    Starting,
    Leader,
    /// Who the leader is.
    Standby(String),
}

pub struct Engine {
    pub folder: Folder,
    pub state: State,
    pub redis: Arc<Redis>,
    pub started_at: Millis,
    pub intake: Mutex<Intake>,
    pub vitals: Mutex<Vitals>,
    pub stopping: CancellationToken,
    /// Held while the world is being replaced.
    pub editing: tokio::sync::Mutex<()>,
    world: watch::Sender<Arc<World>>,
    /// Every source that has been used, so that its budget lasts through any reload.
    stations: Mutex<BTreeMap<String, Arc<Station>>>,
    role: RwLock<Role>,
    pauses: Mutex<Pauses>,
    /// Rules whose windows have not begun, and that `warm` is reading all the same.
    summoned: Mutex<Vec<String>>,
    troubles: Mutex<BTreeMap<String, Trouble>>,
    passes: TaskTracker,
    applying: Mutex<()>,
    saving: tokio::sync::Mutex<()>,
}

impl Engine {
    /// An engine with no plan yet.
    pub async fn new(settings: Arc<Settings>, folder: Folder, role: Role) -> Result<Arc<Self>> {
        let redis = Arc::new(Redis::new(&settings.redis)?);
        let state = State::open(&folder).await?;
        let pauses = Mutex::new(state.fact(Topic::Pauses, "").await?.unwrap_or_default());
        let (plan, sources, keepers, pending, lists) = Default::default();
        let world = watch::Sender::new(Arc::new(World { settings, plan, sources, keepers, pending, lists }));
        let (intake, vitals, summoned, stopping, editing, stations, troubles, passes, applying, saving) =
            Default::default();
        let (role, started_at) = (RwLock::new(role), time::now());
        Ok(Arc::new(Self {
            folder,
            state,
            redis,
            started_at,
            intake,
            vitals,
            summoned,
            stopping,
            editing,
            world,
            stations,
            role,
            pauses,
            troubles,
            passes,
            applying,
            saving,
        }))
    }

    pub fn world(&self) -> Arc<World> {
        self.world.borrow().clone()
    }

    /// Tells of each new world.
    pub fn worlds(&self) -> watch::Receiver<Arc<World>> {
        self.world.subscribe()
    }

    pub fn role(&self) -> Role {
        self.role.read().clone()
    }

    pub fn is_leader(&self) -> bool {
        *self.role.read() == Role::Leader
    }

    pub fn is_daemon(&self) -> bool {
        *self.role.read() != Role::OneShot
    }

    pub fn set_role(&self, role: Role) {
        *self.role.write() = role;
        self.apply_rules();
    }

    pub fn pauses(&self) -> Pauses {
        self.pauses.lock().clone()
    }

    /// Stores the pauses before they take effect, so that one that was acknowledged lasts.
    pub async fn change_pauses(&self, change: impl FnOnce(&mut Pauses)) -> Result<()> {
        let _editing = self.editing.lock().await;
        let mut pauses = self.pauses();
        change(&mut pauses);
        self.state.set_fact(Topic::Pauses, "", &pauses).await?;
        self.state.sync().await?;
        *self.pauses.lock() = pauses;
        self.apply_rules();
        Ok(())
    }

    /// Lets the passes under way finish, and stores what they confirmed.
    pub async fn stop(&self) -> Result<()> {
        self.stopping.cancel();
        self.passes.close();
        let longest = self.world().settings.sources.values().map(|source| source.timeout).max().unwrap_or(0);
        let _ = tokio::time::timeout(time::duration(2 * longest), self.passes.wait()).await;
        self.world().keepers.values().for_each(|keeper| keeper.retired.cancel());
        self.save().await
    }
}

impl World {
    pub fn rule(&self, name: &str) -> Result<&Arc<Rule>> {
        match self.plan.rules.get(name) {
            Some(rule) => Ok(rule),
            None => bail!("there is no rule {name:?}. The rules are: {}", names(self.plan.rules.keys())),
        }
    }

    pub fn keeper(&self, cache: &str) -> Result<&Arc<Keeper>> {
        match (self.keepers.get(cache), self.pending.get(cache)) {
            (Some(keeper), _) => Ok(keeper),
            (_, Some(error)) => bail!("cache {cache} waits for source {}: {error}", self.plan.caches[cache].source),
            _ => bail!("there is no cache {cache:?}. The caches are: {}", names(self.plan.caches.keys())),
        }
    }

    /// The cache that a key belongs to, and its id.
    pub fn resolve(&self, key: &str) -> Option<(&Arc<Keeper>, Id)> {
        let matching = self.keepers.values().filter_map(|keeper| Some((keeper, keeper.space.id_of(key)?)));
        matching.max_by_key(|(keeper, _)| keeper.cache.key.specificity())
    }
}

pub fn names<'a>(names: impl Iterator<Item = &'a String>) -> String {
    let names: Vec<&str> = names.map(String::as_str).collect();
    if names.is_empty() { "none".into() } else { names.join(", ") }
}
