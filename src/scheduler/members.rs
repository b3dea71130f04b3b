//! Which rules keep which keys. Keys listed by the same rules form a group and share its terms.

use std::sync::Arc;

use hashbrown::HashMap;
use serde::{Deserialize, Serialize};

use super::entry::{Entry, Flag, Status};
use super::{Agenda, Slot, Terms};
use crate::key::Id;
use crate::time::Millis;
use crate::whitelist::IdList;

/// A rule that is in force.
#[derive(Clone)]
pub struct Membership {
    pub rule: String,
    /// In warming order. None for a rule that keeps the hot keys.
    pub ids: Option<Arc<IdList>>,
    pub terms: Terms,
}

/// What has happened to some keys.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    /// Expired while they were kept.
    pub lapses: u64,
    /// Found to differ from the source, or switched at an edge.
    pub changed: u64,
}

#[derive(Default)]
pub struct Members {
    pub rules: Vec<Membership>,
    tallies: HashMap<String, Tally>,
    /// The first group is of no rule.
    groups: Vec<Group>,
    hot: Vec<Slot>,
}

struct Group {
    /// Indexes into `rules`.
    rules: Vec<usize>,
    /// For a key that is not hot, and for one that is.
    terms: [Terms; 2],
}

impl Members {
    pub fn longest_list(&self) -> usize {
        self.rules.iter().map(|rule| rule.ids.as_ref().map_or(self.hot.len(), |ids| ids.len())).max().unwrap_or(0)
    }

    pub fn has_lists(&self) -> bool {
        self.rules.iter().any(|rule| rule.ids.is_some())
    }

    /// The rules of a key with this group and heat, as indexes into `rules`.
    pub fn rules_of(&self, group: u16, is_hot: bool) -> impl Iterator<Item = usize> {
        let hot = (0..self.rules.len()).filter(move |&index| is_hot && self.rules[index].ids.is_none());
        self.groups.get(usize::from(group)).into_iter().flat_map(|group| group.rules.iter().copied()).chain(hot)
    }

    pub fn group_count(&self) -> usize {
        self.groups.len().max(1)
    }

    pub fn count(&mut self, entry: &Entry, add: impl Fn(&mut Tally)) {
        for index in self.rules_of(entry.group, entry.is(Flag::Hot)).collect::<Vec<_>>() {
            add(self.tallies.entry_ref(&self.rules[index].rule).or_default());
        }
    }
}

impl Agenda {
    pub(super) fn terms(&self, slot: Slot) -> &Terms {
        let entry = &self.table[slot];
        self.members
            .groups
            .get(usize::from(entry.group))
            .map_or(&Terms::NONE, |group| &group.terms[usize::from(entry.is(Flag::Hot))])
    }

    pub(super) fn is_member(&self, entry: &Entry) -> bool {
        entry.group != 0 || entry.is(Flag::Hot)
    }

    /// Replaces the rules in force, and says whether their lists changed. A key that stays kept is not disturbed.
    pub fn set_rules(&mut self, rules: Vec<Membership>, now: Millis) -> bool {
        let old = std::mem::replace(&mut self.members.rules, rules);
        let pairs = || old.iter().zip(&self.members.rules);
        let address = |rule: &Membership| rule.ids.as_ref().map(Arc::as_ptr);
        let same_lists =
            old.len() == self.members.rules.len() && pairs().all(|(old, new)| address(old) == address(new));
        if same_lists && pairs().all(|(old, new)| old.terms == new.terms) {
            return false;
        }
        let same_edges = same_lists && pairs().all(|(old, new)| old.terms.edge == new.terms.edge);
        if !same_lists {
            self.regroup();
            self.survey_new();
        }
        for group in 0..self.members.groups.len() {
            let terms = |is_hot| {
                self.members
                    .rules_of(group as u16, is_hot)
                    .map(|index| self.members.rules[index].terms)
                    .reduce(Terms::strictest)
            };
            self.members.groups[group].terms = [false, true].map(|is_hot| terms(is_hot).unwrap_or(Terms::NONE));
        }
        self.sort_staged(!same_edges, now);
        self.replan_all(now);
        !same_lists
    }

    fn regroup(&mut self) {
        let empty = |rules| Group { rules, terms: [Terms::NONE; 2] };
        self.members.groups = vec![empty(Vec::new())];
        for slot in 0..self.table.end() {
            self.table[slot].group = 0;
        }
        self.table.reserve(self.members.longest_list());
        if self.table.end() == 0
            && let Some(first) = self.members.rules.iter().find_map(|rule| rule.ids.as_ref())
        {
            self.table.start_with(first);
        }
        for (index, rule) in self.members.rules.iter().enumerate() {
            let (groups, mut slot) = (&mut self.members.groups, Slot::MAX);
            // The group that each earlier group's keys move to when this rule lists them too.
            let mut joined = vec![0; groups.len()];
            for (rank, id) in (0..).zip(rule.ids.iter().flat_map(|ids| ids.iter())) {
                slot = self.table.find_or_add(slot, id);
                let entry = &mut self.table[slot];
                let old = usize::from(entry.group);
                if joined[old] == 0 {
                    // Past 65,535 combinations of rules, the rest share the last group and so get stricter terms.
                    let rules = [&groups[old].rules[..], &[index]].concat();
                    match groups.get_mut(usize::from(u16::MAX)) {
                        Some(last) => {
                            last.rules = last
                                .rules
                                .iter()
                                .chain(&rules)
                                .copied()
                                .collect::<std::collections::BTreeSet<_>>()
                                .into_iter()
                                .collect()
                        }
                        None => groups.push(empty(rules)),
                    }
                    joined[old] = (groups.len() - 1) as u16;
                }
                entry.rank = if old == 0 { rank } else { entry.rank.min(rank) };
                entry.group = joined[old];
            }
        }
    }

    /// Replaces the hot keys, hottest first. They count only while a rule keeps hot keys.
    pub fn set_hot(&mut self, ids: &[Id], now: Millis) {
        let ids = if self.members.rules.iter().any(|rule| rule.ids.is_none()) { ids } else { &[] };
        let cooled = std::mem::take(&mut self.members.hot);
        for &slot in &cooled {
            self.table[slot].set(Flag::Hot, false);
        }
        for (rank, id) in (0..).zip(ids) {
            let slot = self.table.find_or_add(Slot::MAX, id);
            let entry = &mut self.table[slot];
            entry.set(Flag::Hot, true);
            entry.rank = if entry.group == 0 { rank } else { entry.rank };
            if entry.status == Status::Unknown {
                self.touch(slot);
            }
            self.members.hot.push(slot);
        }
        for slot in cooled.into_iter().chain(self.members.hot.clone()) {
            self.replan(slot, now);
        }
    }

    /// What has happened to each rule's keys since the last call.
    pub fn take_tallies(&mut self) -> impl Iterator<Item = (String, Tally)> + use<> {
        std::mem::take(&mut self.members.tallies).into_iter()
    }

    /// The keys that may be in Redis, with their confirmed digests, among every `parts`th slot from `part` on.
    pub fn possibly_present(&self, part: u32, parts: u32) -> Vec<(Id, Option<std::num::NonZeroU64>)> {
        let slots = (part..self.table.end()).step_by(parts as usize);
        let may_be_there =
            |entry: &Entry| !entry.is(Flag::Vacant) && (entry.is_present() || entry.status == Status::Unknown);
        slots
            .filter(|&slot| may_be_there(&self.table[slot]))
            .map(|slot| (self.table.id(slot).into(), self.table[slot].digest))
            .collect()
    }

    /// About `count` listed ids, spread over the whole table. With `cached`, only those whose row was confirmed.
    pub fn witnesses(&self, count: usize, cached: bool) -> Vec<Id> {
        let suits = |(slot, entry): &(Slot, &Entry)| {
            let terms = self.terms(*slot);
            terms.listed
                && if cached {
                    entry.digest.is_some() && !entry.is(Flag::Marker) && entry.read_at >= terms.crossed
                } else {
                    !terms.is_early
                }
        };
        let step = self.table.iter().filter(suits).count().div_ceil(count).max(1);
        self.table.iter().filter(suits).step_by(step).map(|(slot, _)| self.table.id(slot).into()).collect()
    }

    pub fn slots(&self) -> u32 {
        self.table.end()
    }
}
