//! Puts a [`World`] in force, and keeps each cache's rules in step with the calendar.

use std::sync::Arc;

use anyhow::Result;
use jiff::Timestamp;

use super::{Basis, Engine, Pauses, World};
use crate::config::{Hot, ListSource, Plan};
use crate::refresh::Keeper;
use crate::scheduler::Membership;
use crate::time::{self, MINUTE};

/// What `keepwarm hot` shows for a cache that no rule keeps hot keys of.
const WATCHED: Hot = Hot { top: 1000, min_rate: 0.0, half_life: 5 * MINUTE };

/// While it lives, a rule's keys count as listed even before its lead.
pub struct Summons<'a> {
    engine: &'a Engine,
    rule: String,
}

impl Drop for Summons<'_> {
    fn drop(&mut self) {
        let mut summoned = self.engine.summoned.lock();
        summoned.iter().position(|rule| *rule == self.rule).map(|index| summoned.swap_remove(index));
    }
}

impl World {
    /// The rules that have to do with a cache's keys at `at`.
    fn memberships(&self, cache: &str, pauses: &Pauses, summoned: &[String], at: Timestamp) -> Vec<Membership> {
        let membership = |rule: &Arc<crate::config::Rule>| {
            let (ids, count) = match &rule.list {
                ListSource::Hot(hot) => (None, hot.top),
                _ => self.lists.get(&rule.name).map(|list| (Some(list.ids.clone()), list.ids.len()))?,
            };
            let one_read = self.sources[&rule.cache.source].limits.time_to_read(count);
            let terms = super::terms(rule, one_read, pauses.rules.contains(&rule.name), at);
            let is_summoned = summoned.contains(&rule.name) && terms.is_none_or(|terms| !terms.keeps);
            Some(Membership {
                rule: rule.name.clone(),
                ids,
                terms: if is_summoned { super::terms::ahead_of_time(rule, at) } else { terms? },
            })
        };
        self.plan.rules_of(cache).filter_map(membership).collect()
    }

    /// The hot rules of a cache as one: the most keys, the lowest bar and the longest memory.
    fn heat_settings(&self, cache: &str, now: Timestamp) -> Hot {
        let active = self.plan.rules_of(cache).filter(|rule| rule.calendar.phase(now).is_active());
        let hot = active.filter_map(|rule| if let ListSource::Hot(hot) = rule.list { Some(hot) } else { None });
        hot.reduce(|a, b| Hot {
            top: a.top.max(b.top),
            min_rate: a.min_rate.min(b.min_rate),
            half_life: a.half_life.max(b.half_life),
        })
        .unwrap_or(WATCHED)
    }
}

impl Engine {
    /// The stored plan, if there is one and it still fits `keepwarm.toml`.
    pub async fn last_good(&self) -> Option<World> {
        let (settings, documents) = (self.world().settings.clone(), self.state.last_schedules().await.ok()?);
        let plan = Plan::parse(documents, &settings).ok().filter(|plan| !plan.caches.is_empty())?;
        self.prepare(settings, plan, Basis::LastGood).await.ok()
    }

    /// The caller holds `editing`, or is alone.
    pub async fn install(&self, world: World) -> Result<()> {
        let (old, world, now) = (self.world(), Arc::new(world), Timestamp::now());
        let is_new = |name: &String, keeper| old.keepers.get(name).is_none_or(|old| !Arc::ptr_eq(old, keeper));
        let fresh: Vec<&Arc<Keeper>> =
            world.keepers.iter().filter(|(name, keeper)| is_new(name, keeper)).map(|(_, keeper)| keeper).collect();
        self.intake.lock().set_caches(world.keepers.iter().map(|(name, keeper)| {
            (name.clone(), keeper.space.clone(), keeper.cache.copies > 0, world.heat_settings(name, now))
        }));
        for keeper in &fresh {
            let memberships = world.memberships(&keeper.cache.name, &self.pauses(), &[], now);
            tokio::task::block_in_place(|| keeper.edit().set_rules(memberships, time::now()));
            self.restore(keeper, old.keepers.get(&keeper.cache.name)).await?;
        }
        for (name, keeper) in &old.keepers {
            if world.keepers.get(name).is_none_or(|new| !Arc::ptr_eq(new, keeper)) {
                keeper.retired.cancel();
            }
        }
        for supply in world.sources.values() {
            supply.station.reconfigure(supply.source.clone(), supply.limits);
        }
        self.world.send_replace(world.clone());
        self.apply_rules();
        fresh.into_iter().for_each(Keeper::start);
        Ok(())
    }

    /// Tells each cache which rules are in force now. It costs next to nothing when that has not changed.
    pub fn apply_rules(&self) {
        tokio::task::block_in_place(|| {
            let _one_at_a_time = self.applying.lock();
            let (world, pauses, summoned, now) =
                (self.world(), self.pauses(), self.summoned.lock().clone(), Timestamp::now());
            for (name, supply) in &world.sources {
                supply.station.set_paused(pauses.sources.contains(name));
            }
            for (name, keeper) in &world.keepers {
                self.intake
                    .lock()
                    .heat(name)
                    .into_iter()
                    .for_each(|heat| heat.settings = world.heat_settings(name, now));
                let changed = keeper.edit().set_rules(world.memberships(name, &pauses, &summoned, now), time::now());
                if changed {
                    keeper.guard.lock().unvet();
                    self.apply_heat(keeper);
                }
                keeper.edit().set_keeping(self.is_leader(), time::now());
            }
        });
    }

    pub fn summon(&self, rule: &str) -> Summons<'_> {
        self.summoned.lock().push(rule.to_owned());
        self.apply_rules();
        Summons { engine: self, rule: rule.to_owned() }
    }

    /// Gives a cache its current hot set.
    pub fn apply_heat(&self, keeper: &Keeper) {
        let hot: Vec<_> =
            self.intake.lock().hot(&keeper.cache.name, usize::MAX).into_iter().map(|(id, _)| id).collect();
        keeper.edit().set_hot(&hot, time::now());
    }

    /// The next instant at which any rule's phase changes.
    pub fn next_edge(&self) -> Option<Timestamp> {
        let now = Timestamp::now();
        self.world().plan.rules.values().filter_map(|rule| rule.calendar.next_change(now)).min()
    }
}
