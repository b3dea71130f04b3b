//! The one function that decides every write, from what was observed, what was loaded and the key's state.

use crate::cache::PROVISIONAL_TTL;
use crate::scheduler::{Phase, Terms, Timing, margin};
use crate::time::{Millis, NEVER, SECOND};

/// What Redis holds, beside what the source holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    Absent,
    Same,
    Differs,
    Foreign,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Wanted {
    Row,
    Marker,
    Nothing,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Case {
    pub standing: Standing,
    pub wanted: Wanted,
    pub holds_marker: bool,
    /// The key's expiry as observed: [`NEVER`] if it is persistent.
    pub expires: Millis,
    /// Set when this pass wrote the value provisionally: the least expiry that its confirmation must give.
    pub confirming: Option<Millis>,
    pub is_sliding: bool,
    /// The expiry that a value written now should get.
    pub target: Millis,
    /// An expiry from here on is as good as `target`.
    pub enough: Millis,
    /// The value holds a logical expiry that needs renewing, so a longer TTL will not do.
    pub reseal: bool,
    pub provisional_until: Millis,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Leave,
    Extend {
        until: Millis,
    },
    /// Fenced on the observed value and expiry.
    Replace {
        until: Millis,
    },
    /// No fence can show that the row is still current: the key is absent, or its expiry keeps moving. So the value is
    /// written for a short time and read again, and then lives at least until `then`.
    Provisional {
        until: Millis,
        then: Millis,
    },
    Delete,
}

/// An extension by less than this is not worth a write.
const TRIVIAL: Millis = 20;

pub fn decide(case: &Case) -> Action {
    let promised = case.confirming.unwrap_or(case.expires);
    // A TTL only grows, and a persistent key stays so. But a marker for a deleted row starts a short life of its own.
    let starts_afresh = case.standing == Standing::Absent || (case.wanted == Wanted::Marker && !case.holds_marker);
    let until = if starts_afresh { case.target } else { case.target.max(promised) };
    let provisional =
        Action::Provisional { until: case.provisional_until, then: if starts_afresh { 0 } else { promised } };
    match (case.standing, case.wanted) {
        (Standing::Foreign, _) | (Standing::Absent | Standing::Same, Wanted::Nothing) => Action::Leave,
        (Standing::Differs, Wanted::Nothing) => Action::Delete,
        (Standing::Absent, _) => provisional,
        (Standing::Same, _) if !case.reseal && case.confirming.is_none() && case.enough <= case.expires + TRIVIAL => {
            Action::Leave
        }
        (Standing::Same, _) if !case.reseal && until < NEVER => Action::Extend { until },
        _ if case.is_sliding && case.confirming.is_none() => provisional,
        _ => Action::Replace { until },
    }
}

/// When a value confirmed now should expire. `chance` is uniform in 0..1.
pub fn target(timing: &Timing, terms: &Terms, id: &str, is_marker: bool, chance: f64, now: Millis) -> Millis {
    if is_marker {
        // A marker's jitter shortens it, so that a new row is never hidden for longer than `null_ttl`.
        return (now + timing.null_ttl - (timing.null_ttl as f64 * timing.jitter.min(0.04) * chance) as Millis)
            .min(terms.marker_limit());
    }
    let spread = || Phase::of(id).share_of(timing.ttl);
    let life = if terms.winding_down {
        timing.ttl / 10 + spread() * 9 / 10
    } else {
        timing.ttl + (timing.ttl as f64 * timing.jitter * chance) as Millis
    };
    // Each key's own fixed time past the window, so that a hold costs one write and ends without a cliff.
    (now + life).max(if terms.hold_until > now { terms.hold_until + margin(timing.ttl) + spread() } else { 0 })
}

/// A key that still has all of `ttl` to live is within the jitter of any ordinary target, and needs no write.
pub fn enough(timing: &Timing, target: Millis, now: Millis) -> Millis {
    // A hold's target is at least a margin past its window, so one within that much of `ttl` is met too.
    let is_ordinary = target <= now + timing.ttl + margin(timing.ttl);
    if is_ordinary { now + timing.ttl } else { target }
}

/// Long enough for the confirming read, and within the promised ten seconds even if the clocks are a little apart.
pub fn provisional_until(target: Millis, load_time: Millis, now: Millis) -> Millis {
    target.max(now + 3 * SECOND / 2 + 3 * load_time).min(now + PROVISIONAL_TTL - SECOND / 5)
}
