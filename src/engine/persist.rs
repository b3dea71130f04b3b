//! Carries what the keepers know across a restart, or from one keeper to its replacement.

use std::sync::Arc;

use anyhow::{Context, Result};

use super::{Engine, World};
use crate::config::ListSource;
use crate::refresh::{Guard, Keeper};
use crate::state::Topic;
use crate::time;

impl Engine {
    pub(super) async fn restore(&self, keeper: &Keeper, predecessor: Option<&Arc<Keeper>>) -> Result<()> {
        let (cache, now) = (&*keeper.cache, time::now());
        if predecessor.is_none()
            && let Some(saved) = self.state.fact(Topic::Hot, &cache.name).await?
            && let Some(heat) = self.intake.lock().heat(&cache.name)
        {
            heat.restore(saved, |id| keeper.space.check(id).is_ok());
        }
        self.apply_heat(keeper);
        if let Some(old) = predecessor {
            let confirmations = {
                let agenda = old.agenda();
                agenda.confirmations(0..agenda.slots())
            };
            let mut agenda = keeper.agenda();
            agenda.restore_confirmations(confirmations.into_iter().filter(|_| old.cache.key == cache.key), true, now);
            agenda.resave();
            return Ok(());
        }
        self.state
            .replay(cache, |run, is_outdated| keeper.agenda().restore_confirmations(run.into_iter(), is_outdated, now))
            .await?;
        self.state
            .replay(cache, |run, is_outdated| keeper.agenda().restore_staged(run.into_iter().filter(|_| !is_outdated)))
            .await?;
        if let Some((fingerprint, guard)) = self.state.fact::<(u64, Guard)>(Topic::Guard, &cache.name).await?
            && fingerprint == cache.fingerprint
        {
            *keeper.guard.lock() = guard;
        }
        Ok(())
    }

    /// Stores the world's plan as the last good one.
    pub async fn save_plan(&self, world: &World) -> Result<()> {
        let is_read = |rule: &str| matches!(world.plan.rules[rule].list, ListSource::File(_) | ListSource::Query(_));
        let lists: Vec<_> =
            world.lists.iter().filter(|(rule, _)| is_read(rule)).map(|(rule, list)| list.stored(rule)).collect();
        let rules: Vec<&str> = world.plan.rules.keys().map(String::as_str).collect();
        let caches: Vec<&str> = world.plan.caches.keys().map(String::as_str).collect();
        self.save().await?;
        self.state.save_plan(&world.plan.documents, &lists, &rules, &caches).await
    }

    /// Stores what has changed since the last call. After a failure, the next call stores everything.
    pub async fn save(&self) -> Result<()> {
        let _one_at_a_time = self.saving.lock().await;
        for keeper in self.world().keepers.values() {
            let context = || format!("cannot write to {}", self.folder.path().display());
            self.save_keeper(keeper).await.inspect_err(|_| keeper.agenda().resave()).with_context(context)?;
        }
        Ok(())
    }

    async fn save_keeper(&self, keeper: &Keeper) -> Result<()> {
        let cache = &*keeper.cache;
        self.state.append(cache, || keeper.agenda().take_stage_records()).await?;
        self.state.append(cache, || keeper.agenda().take_confirmations()).await?;
        let guard = keeper.guard.lock().clone();
        self.state.set_fact(Topic::Guard, &cache.name, &(cache.fingerprint, guard)).await?;
        self.state.set_fact(Topic::Shape, &cache.name, &(cache.fingerprint, &*keeper.shape())).await
    }

    pub async fn save_heat(&self) -> Result<()> {
        let saved: Vec<_> =
            self.intake.lock().meters.iter().map(|meter| (meter.cache.clone(), meter.heat.save())).collect();
        for (cache, heat) in saved {
            self.state.set_fact(Topic::Hot, &cache, &heat).await?;
        }
        Ok(())
    }
}
