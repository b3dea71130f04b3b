//! Instances that share a Redis and a `name` elect one leader through a lease in that Redis.
//!
//! The lease only limits load. Correctness rests on the fence, so two leaders for a moment do no harm.

use std::sync::Arc;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use crate::cache::{CacheError, Claim};
use crate::config::ListSource;
use crate::engine::{Engine, Role, Trouble, World};
use crate::state::Topic;
use crate::time::{self, Millis, SECOND};

const LEASE: Millis = 3 * SECOND;
const BEAT: Millis = SECOND / 4;
/// A lease that vanishes may have been flushed or evicted. Its holder has this long to write it again.
const COURTESY: Millis = SECOND;

/// What an instance writes about itself. `id` comes first, since a lease is recognised by how it starts.
#[derive(Serialize, Deserialize)]
struct Badge {
    id: String,
    host: String,
    schedules: u64,
    lists: u64,
    /// Digests of the caches' keys. Instances with none in common are unrelated.
    caches: Vec<u32>,
}

struct Candidate {
    engine: Arc<Engine>,
    id: String,
    host: String,
    /// Fixed at the start, like the Redis that it is a name in.
    name: String,
}

impl Candidate {
    /// The id lasts across restarts, so that an instance that was killed takes its own lease back at once. It also
    /// depends on the host and the folder, so that a copy of the state is another instance.
    async fn new(engine: Arc<Engine>) -> Self {
        let seed = engine.state.fact(Topic::Instance, "").await.ok().flatten().unwrap_or_else(|| fastrand::u64(..));
        let _ = engine.state.set_fact(Topic::Instance, "", &seed).await;
        let host = gethostname::gethostname().to_string_lossy().into_owned();
        let id = format!("{:016x}", xxh3_64(format!("{seed} {host} {}", engine.folder.path().display()).as_bytes()));
        Self { name: engine.world().settings.name.clone(), host: format!("{host} ({})", &id[..6]), id, engine }
    }

    fn badge(&self, world: &World) -> Badge {
        let (mut schedules, mut lists) = (Xxh3::new(), Xxh3::new());
        world
            .plan
            .documents
            .iter()
            .flat_map(|document| document.text.lines())
            .for_each(|line| schedules.update(line.trim().as_bytes()));
        // A query's result differs with the moment at which it ran.
        let fixed =
            world.lists.iter().filter(|(rule, _)| !matches!(world.plan.rules[*rule].list, ListSource::Query(_)));
        fixed.for_each(|(_, list)| lists.update(&list.digest.to_le_bytes()));
        let caches =
            world.plan.caches.values().map(|cache| xxh3_64(cache.key.glob().as_bytes()) as u32).take(50).collect();
        Badge {
            id: self.id.clone(),
            host: self.host.clone(),
            schedules: schedules.digest(),
            lists: lists.digest(),
            caches,
        }
    }

    /// Claims `keepwarm:NAME:POST`, and returns whose it is afterwards.
    async fn claim(
        &self,
        post: &str,
        badge: &Badge,
        lease: Millis,
        take_if_free: bool,
    ) -> Result<Option<Badge>, CacheError> {
        let (owner, value) =
            (format!("{{\"id\":\"{}\"", self.id), serde_json::to_string(badge).expect("a badge serializes"));
        let claim = Claim { owner: &owner, value: &value, lease, take_if_free };
        let held = self.engine.redis.claim(&[&format!("keepwarm:{}:{post}", self.name)], &claim).await.remove(0)?;
        let unreadable = |_| Badge {
            id: String::new(),
            host: "an unknown instance".into(),
            schedules: 0,
            lists: 0,
            caches: Vec::new(),
        };
        Ok(held.map(|held| serde_json::from_slice(&held).unwrap_or_else(unreadable)))
    }

    /// A standby that differs says so in a second key, so that the leader's `status` shows it too.
    async fn compare(&self, mine: &Badge, leader: Option<&Badge>) {
        let dissents = leader.is_some_and(|leader| (leader.schedules, leader.lists) != (mine.schedules, mine.lists));
        let dissenter = self.claim("dissent", mine, if dissents { LEASE } else { 0 }, dissents).await.ok().flatten();
        let (other, role) =
            if leader.is_some() { (leader.filter(|_| dissents), "leader") } else { (dissenter.as_ref(), "standby") };
        match other {
            None => self.engine.clear("standby"),
            Some(other) if !other.caches.iter().any(|cache| mine.caches.contains(cache)) => self.engine.raise(Trouble::error(
                "standby",
                format!("name clash: the {role} {} keeps other caches under the same name {:?}, so the standby's keys are not kept", other.host, self.name),
                "Give each deployment its own name in keepwarm.toml",
            )),
            Some(other) => {
                let what = if other.schedules == mine.schedules { "lists" } else { "schedules" };
                let message = format!("the {what} of the {role} {} differ from this instance's", other.host);
                self.engine.raise(Trouble::warning("standby", message, "Give every instance the same files and feeds"));
            }
        }
    }
}

pub async fn campaign(engine: Arc<Engine>) -> Result<()> {
    let candidate = Candidate::new(engine.clone()).await;
    let mut free_since = None;
    loop {
        let (badge, role, now) = (candidate.badge(&engine.world()), engine.role(), time::now());
        let may_take = !matches!(role, Role::Standby(_)) || free_since.is_some_and(|since| now - since >= COURTESY);
        let claimed = candidate.claim("leader", &badge, LEASE, may_take).await;
        free_since = matches!(claimed, Ok(None)).then(|| free_since.unwrap_or(now));
        let next = match claimed {
            Ok(None) => role.clone(),
            Ok(Some(holder)) => {
                let is_mine = holder.id == badge.id;
                engine.clear("lease");
                candidate.compare(&badge, Some(&holder).filter(|_| !is_mine)).await;
                if is_mine { Role::Leader } else { Role::Standby(holder.host) }
            }
            // Keys must be kept even where Redis is too full for the lease, or forbids its key.
            Err(error) if error.refused => {
                let remedy = "Allow the keys keepwarm:*; until then every instance leads";
                engine.raise(Trouble::warning("lease", format!("Redis refuses the leader's lease: {error}"), remedy));
                Role::Leader
            }
            // A leader that cannot reach Redis does no work either, and learns of a successor as soon as it can.
            Err(_) => role.clone(),
        };
        if next != role {
            match &next {
                Role::Standby(leader) => tracing::info!("standing by: the leader is {leader}"),
                _ => tracing::info!("leading"),
            }
            engine.set_role(next);
        }
        time::sleep(BEAT).await;
    }
}

/// Lets a standby take over without waiting for the lease to run out.
pub async fn resign(engine: &Arc<Engine>) {
    let candidate = Candidate::new(engine.clone()).await;
    let _ = tokio::time::timeout(
        time::duration(SECOND),
        candidate.claim("leader", &candidate.badge(&engine.world()), 0, false),
    )
    .await;
}
