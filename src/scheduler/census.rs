//! Counting keys by their state, for `status`, the metrics and `explain`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::entry::{Flag, Status};
use super::{Agenda, Lane, Slot, margin};
use crate::key::Id;
use crate::time::{MINUTE, Millis, NEVER};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    pub kept: u64,
    /// In Redis, with a row.
    pub warm: u64,
    /// The source has no row.
    pub missing: u64,
    pub absent: u64,
    pub foreign: u64,
    pub failed: u64,
    /// Of the warm ones, those not yet compared with the source.
    pub unconfirmed: u64,
    /// Not read within their TTL, and kept alive by extensions.
    pub stale: u64,
    /// They will expire unless they are read soon.
    pub lapsing: u64,
    pub queued: u64,
    pub unstaged: u64,
    /// Let go because Redis is full.
    pub shed: u64,
    pub oldest_confirmation_ms: Millis,
}

impl std::ops::AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        let Self {
            kept,
            warm,
            missing,
            absent,
            foreign,
            failed,
            unconfirmed,
            stale,
            lapsing,
            queued,
            unstaged,
            shed,
            oldest_confirmation_ms,
        } = other;
        *self = Self {
            kept: self.kept + kept,
            warm: self.warm + warm,
            missing: self.missing + missing,
            absent: self.absent + absent,
            foreign: self.foreign + foreign,
            failed: self.failed + failed,
            unconfirmed: self.unconfirmed + unconfirmed,
            stale: self.stale + stale,
            lapsing: self.lapsing + lapsing,
            queued: self.queued + queued,
            unstaged: self.unstaged + unstaged,
            shed: self.shed + shed,
            oldest_confirmation_ms: self.oldest_confirmation_ms.max(oldest_confirmation_ms),
        };
    }
}

#[derive(Debug, Clone, Default)]
pub struct Census {
    pub total: Counts,
    pub rules: BTreeMap<String, Counts>,
    /// The reads each second that keeping these keys takes.
    pub steady_rate: f64,
    /// How many keys expire in each step of `expiry_step` from now. The last holds all that are later.
    pub expiries: Vec<u64>,
    pub expiry_step: Millis,
    /// A foreign key and a failed one, each with its reason.
    pub foreign_example: Option<(Id, String)>,
    pub failed_example: Option<(Id, String)>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct KeyReport {
    pub status: Status,
    pub lacks_row: bool,
    pub is_listed: bool,
    /// The edge for which it has a staged value.
    pub staged_for: Option<Millis>,
    pub has_staged_row: bool,
    /// Staging has yet to reach it.
    pub is_unstaged: bool,
    pub confirmed_at: Option<Millis>,
    pub next_read: Option<Millis>,
    pub note: Option<String>,
}

const EXPIRY_STEPS: usize = 30;

impl Agenda {
    pub fn census(&self, now: Millis) -> Census {
        let expiry_step =
            (self.timing.ttl as f64 * (1.0 + self.timing.jitter)) as Millis / (EXPIRY_STEPS as Millis - 1) + 1;
        let mut census = Census { expiries: vec![0; EXPIRY_STEPS], expiry_step, ..Census::default() };
        // For each group and heat: its counts, and how many of its keys lack a row.
        let mut groups = vec![(Counts::default(), 0); self.members.group_count() * 2];
        for (slot, entry) in self.table.iter() {
            let terms = self.terms(slot);
            if !terms.keeps {
                continue;
            }
            let (counts, member) = &mut groups[usize::from(entry.group) * 2 + usize::from(entry.is(Flag::Hot))];
            *member = slot;
            counts.kept += 1;
            *match entry.status {
                Status::Confirmed | Status::NoRow if entry.lacks_row() => &mut counts.missing,
                Status::Confirmed | Status::Unconfirmed => &mut counts.warm,
                Status::Foreign => &mut counts.foreign,
                Status::Failed => &mut counts.failed,
                _ => &mut counts.absent,
            } += 1;
            counts.unconfirmed += u64::from(entry.status == Status::Unconfirmed);
            counts.queued += u64::from(entry.queued.is_some());
            counts.unstaged += u64::from(self.is_unstaged(slot, now));
            let is_shed = self.is_shed(entry, terms);
            counts.shed += u64::from(is_shed);
            if entry.is_present() && entry.status != Status::Foreign && !is_shed {
                census.expiries[(((entry.expires - now).max(0) / expiry_step) as usize).min(EXPIRY_STEPS - 1)] += 1;
                let (life, age) = (self.timing.life(entry.lacks_row()), now - entry.read_at);
                let is_stale = entry.digest.is_some() && age > life;
                let ends = if entry.digest.is_some() {
                    entry.expires.max(self.timing.stale_at(entry.lacks_row(), entry.read_at))
                } else {
                    entry.expires
                };
                // An outage is announced with a quarter of `max_stale` left.
                let warning = if is_stale {
                    (self.timing.max_stale / 4).min(15 * MINUTE).max(margin(life))
                } else {
                    margin(life) / 2
                };
                counts.stale += u64::from(is_stale);
                counts.lapsing += u64::from(ends - now < warning);
                counts.oldest_confirmation_ms =
                    counts.oldest_confirmation_ms.max(if entry.digest.is_some() { age } else { 0 });
            }
        }
        for (index, (counts, member)) in groups.into_iter().enumerate().filter(|(_, (counts, _))| counts.kept > 0) {
            census.total += counts;
            let terms = self.terms(member);
            let rate =
                |keys: u64, is_marker| keys as f64 * 1000.0 / self.timing.period(is_marker, terms.refresh) as f64;
            census.steady_rate += if terms.listed && !terms.paused {
                rate(counts.kept - counts.missing, false) + rate(counts.missing, true)
            } else {
                0.0
            };
            for rule in self
                .members
                .rules_of((index / 2) as u16, index % 2 == 1)
                .map(|rule| &self.members.rules[rule])
                .filter(|rule| rule.terms.keeps)
            {
                *census.rules.entry(rule.rule.clone()).or_default() += counts;
            }
        }
        let example = |status| {
            self.notes
                .iter()
                .filter(|(slot, _)| self.table[**slot].status == status)
                .min_by_key(|(slot, _)| **slot)
                .map(|(slot, note)| (self.table.id(*slot).into(), note.to_string()))
        };
        Census { foreign_example: example(Status::Foreign), failed_example: example(Status::Failed), ..census }
    }

    fn is_unstaged(&self, slot: Slot, now: Millis) -> bool {
        let (entry, terms) = (&self.table[slot], self.terms(slot));
        let can_be_staged = !matches!(entry.status, Status::NoRow | Status::Foreign | Status::Failed);
        can_be_staged
            && terms.edge < NEVER
            && terms.stage_from <= now
            && !entry.is(Flag::StageTried)
            && !entry.is(Flag::Staged)
    }

    pub fn digest(&self, id: &str) -> Option<std::num::NonZeroU64> {
        self.table[self.table.find(id)?].digest
    }

    pub fn report(&self, id: &str, now: Millis) -> Option<KeyReport> {
        let slot = self.table.find(id)?;
        let (entry, prospect) = (&self.table[slot], self.prospect(slot, now));
        let is_now = entry.is(Flag::InFlight) || prospect.lane.is_some_and(|(lane, _)| lane != Lane::Stage);
        Some(KeyReport {
            status: entry.status,
            lacks_row: entry.lacks_row(),
            is_listed: self.terms(slot).listed,
            staged_for: self.staged.get(&slot).map(|staged| staged.edge),
            has_staged_row: self.staged.get(&slot).is_some_and(|staged| matches!(staged.next, super::Next::Row(_))),
            is_unstaged: self.is_unstaged(slot, now),
            confirmed_at: (entry.digest.is_some() || entry.status == Status::NoRow).then_some(entry.read_at),
            next_read: if is_now { Some(now) } else { Some(prospect.wake).filter(|&wake| wake < NEVER / 2) },
            note: self.notes.get(&slot).map(|note| note.to_string()),
        })
    }
}
