//! What a rule asks for its keys at one moment. A key under several rules gets the strictest of each.

use crate::time::{Millis, NEVER};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Terms {
    /// The key is filled and renewed. Otherwise it is read only when asked for, or once more as its rule ends.
    pub keeps: bool,
    /// A list names it, and not just the stats.
    pub listed: bool,
    /// Its rule has ended, and its last TTL should not match the other keys'.
    pub winding_down: bool,
    /// No reads and no replacements.
    pub paused: bool,
    /// Its window has not opened, or only just, so it is no surprise if no row exists yet.
    pub is_early: bool,
    /// A row confirmed before this was confirmed across a window's edge, so it is no surprise if it has gone.
    pub crossed: Millis,
    pub refresh: Option<Millis>,
    /// Its TTL must outlast this.
    pub hold_until: Millis,
    /// A read from before this no longer counts.
    pub fresh_since: Millis,
    /// The last opening and the next. A marker must not hide a row that is published then.
    pub opened: Millis,
    pub opens: Millis,
    /// For a query with `:now`: the last edge, the next, and when to start loading the values for that.
    pub last_edge: Millis,
    pub edge: Millis,
    pub stage_from: Millis,
}

impl Terms {
    /// The terms of a key that no rule keeps.
    pub const NONE: Self = Self {
        keeps: false,
        listed: false,
        winding_down: false,
        paused: false,
        is_early: false,
        crossed: 0,
        refresh: None,
        hold_until: 0,
        fresh_since: 0,
        opened: 0,
        opens: NEVER,
        last_edge: 0,
        edge: NEVER,
        stage_from: NEVER,
    };

    /// The terms of a list with no window.
    pub const LISTED: Self = Self { keeps: true, listed: true, ..Self::NONE };

    pub fn strictest(self, other: Self) -> Self {
        let nearer = if self.edge <= other.edge { self } else { other };
        Self {
            keeps: self.keeps || other.keeps,
            listed: self.listed || other.listed,
            winding_down: self.winding_down && other.winding_down,
            // A rule that has ended cannot overrule a pause.
            paused: (self.paused || other.paused) && [self, other].iter().all(|terms| terms.paused || !terms.keeps),
            is_early: self.is_early && other.is_early,
            crossed: self.crossed.max(other.crossed),
            refresh: self.refresh.into_iter().chain(other.refresh).min(),
            hold_until: self.hold_until.max(other.hold_until),
            fresh_since: self.fresh_since.max(other.fresh_since),
            opened: self.opened.max(other.opened),
            opens: self.opens.min(other.opens),
            last_edge: self.last_edge.max(other.last_edge),
            edge: nearer.edge,
            stage_from: nearer.stage_from,
        }
    }

    /// A marker expires by this. One that a staged value will replace stays just long enough to be switched.
    pub fn marker_limit(&self) -> Millis {
        if self.opens == self.edge { self.opens + 3000 } else { self.opens }
    }
}
