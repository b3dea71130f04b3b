//! What a rule asks for its keys at a given time.

use jiff::Timestamp;

use crate::calendar::{Phase, Window};
use crate::config::{ListSource, Rule};
use crate::scheduler::Terms;
use crate::time::{MINUTE, Millis, NEVER, SECOND, shift, steady};

/// The database's clock may be a little off, and so may a job that publishes rows.
const EDGE_SLOP: Millis = 2 * SECOND;

/// None while the rule has nothing to do with its keys. `one_read` is how long the budget takes to read them all.
pub fn terms(rule: &Rule, one_read: Millis, is_paused: bool, now: Timestamp) -> Option<Terms> {
    let (calendar, ttl, at) = (&rule.calendar, rule.cache.timing.ttl, steady(now));
    let phase = calendar.phase(now);
    let Window { from, until } = calendar.window(now).filter(|_| phase.is_active()).unwrap_or_default();
    // Within this time of an edge, every key has been read again or has lapsed.
    let aftermath = 2 * (ttl + one_read) + 10 * SECOND;
    let closed = calendar.closed(now).and_then(|window| window.until).filter(|&until| now < shift(until, aftermath));
    if !phase.is_active() && closed.is_none() {
        return None;
    }
    let (opened, opens) = if phase == Phase::Open { (from.map(steady), None) } else { (None, from.map(steady)) };
    let (last_edge, edge) = (opened.max(closed.map(steady)).unwrap_or(0), opens.or(until.map(steady)).unwrap_or(NEVER));
    let refreshed = calendar.last_refresh(if phase.is_active() { now } else { closed? }).map_or(0, steady);
    let last_change = last_edge.max(refreshed);
    let terms = Terms {
        keeps: phase.is_active(),
        listed: phase.is_active() && !matches!(rule.list, ListSource::Hot(_)),
        winding_down: !phase.is_active(),
        paused: is_paused,
        is_early: phase != Phase::Open || at < last_edge + (2 * ttl).min(MINUTE),
        crossed: match () {
            () if at >= edge - EDGE_SLOP => edge + EDGE_SLOP,
            () if at < last_edge + aftermath => last_edge + EDGE_SLOP,
            () => 0,
        },
        refresh: rule.refresh.filter(|_| phase.is_active()),
        hold_until: until.filter(|_| rule.hold).map_or(0, steady),
        fresh_since: refreshed,
        opened: opened.unwrap_or(0),
        opens: opens.unwrap_or(NEVER),
        ..Terms::NONE
    };
    if !rule.cache.is_timed() {
        return Some(terms);
    }
    // Closing values are loaded as late as is safe, so that they are as fresh as can be.
    let stage_from = if phase == Phase::Lead { 0 } else { edge - calendar.lead.max(4 * one_read + 5 * SECOND) };
    Some(Terms {
        fresh_since: last_change,
        last_edge,
        edge,
        stage_from: if edge < NEVER { stage_from } else { NEVER },
        ..terms
    })
}

/// The terms of a rule that is warmed by hand before its lead has begun.
pub fn ahead_of_time(rule: &Rule, now: Timestamp) -> Terms {
    let Window { from, until } = rule.calendar.window(now).unwrap_or_default();
    Terms {
        listed: true,
        is_early: true,
        hold_until: until.filter(|_| rule.hold).map_or(0, steady),
        opens: from.map_or(NEVER, steady),
        ..Terms::NONE
    }
}
