//! Holds a cache when writing would likely do harm: the wrong format, a table being reloaded, the wrong database.

use serde::{Deserialize, Serialize};

use crate::key::Id;
use crate::time::{Millis, NEVER, SECOND};

/// Fewer rows than this prove nothing about a table.
pub const SIZEABLE: usize = 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    Foreign,
    Vanished,
    NeverFound,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hold {
    pub cause: Cause,
    pub reason: String,
    /// Some of the vanished rows. The hold ends when most of them are back.
    pub witnesses: Vec<Id>,
}

impl Hold {
    pub fn remedy(&self, cache: &str) -> String {
        match self.cause {
            Cause::Foreign => format!(
                "Run `keepwarm diff` and make the cache's format match, or `keepwarm accept {cache}` to fill the absent keys anyway"
            ),
            Cause::Vanished => {
                format!("Restore the rows, or run `keepwarm accept {cache}` if they are meant to be gone")
            }
            Cause::NeverFound => format!(
                "Check the source's database, the query and the list, or run `keepwarm accept {cache}` if no row exists yet"
            ),
        }
    }
}

/// What one batch, and any witnesses, showed. Only listed ids away from a window's edge count as missing or cached.
#[derive(Debug, Default)]
pub struct Evidence {
    pub found: usize,
    pub missing: usize,
    /// Keys that held a row in Redis, and those of them whose row the source now lacks.
    pub cached: usize,
    pub vanished: Vec<Id>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    Commit,
    Held,
    /// The batch is suspicious but too small to tell. Read more ids, `cached` ones or any, and ask again.
    CallWitnesses {
        cached: bool,
    },
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Guard {
    pub hold: Option<Hold>,
    /// What an operator has accepted, and until when.
    accepted: Vec<(Cause, Millis)>,
    #[serde(skip)]
    has_found_a_row: bool,
    #[serde(skip)]
    vetted_at: Option<Millis>,
    /// The last vetting looked for every key, and found none.
    #[serde(skip)]
    pub saw_all_absent: bool,
}

impl Guard {
    fn is_accepted(&self, cause: Cause, now: Millis) -> bool {
        self.accepted.iter().any(|&(accepted, until)| accepted == cause && now < until)
    }

    fn is_held_for(&self, cause: Cause) -> bool {
        self.hold.as_ref().is_some_and(|hold| hold.cause == cause)
    }

    fn lift(&mut self, cause: Cause) {
        self.hold.take_if(|hold| hold.cause == cause);
    }

    /// Ends the hold. Vanished rows are accepted for `one_round` of reads, and the other causes while they last.
    pub fn accept(&mut self, one_round: Millis, now: Millis) -> Option<Hold> {
        let hold = self.hold.take()?;
        self.accepted.retain(|&(cause, _)| cause != hold.cause);
        self.accepted.push((hold.cause, if hold.cause == Cause::Vanished { now + one_round } else { NEVER }));
        // An emptied table also never yields a row.
        if hold.cause == Cause::Vanished {
            self.accepted.push((Cause::NeverFound, NEVER));
        }
        Some(hold)
    }

    /// The keys have changed, so the live values must be sampled again before the next write.
    pub fn unvet(&mut self) {
        (self.vetted_at, self.saw_all_absent) = (None, false);
    }

    pub fn needs_vetting(&self, batch_has_foreign: bool, now: Millis) -> bool {
        self.vetted_at.is_none_or(|at| (batch_has_foreign || self.is_held_for(Cause::Foreign)) && now - at >= SECOND)
    }

    /// Takes a sample of the cache's live values. `example` says why one of them is foreign.
    pub fn vetted(&mut self, live: usize, foreign: usize, example: &str, now: Millis) {
        (self.vetted_at, self.saw_all_absent) = (Some(now), live == 0);
        if foreign * 2 <= live {
            self.lift(Cause::Foreign);
            self.accepted.retain(|&(cause, _)| cause != Cause::Foreign || foreign > 0);
        } else if !self.is_accepted(Cause::Foreign, now) {
            let reason = format!("{foreign} of {live} sampled live values are foreign, such as {example}");
            self.hold = Some(Hold { cause: Cause::Foreign, reason, witnesses: Vec::new() });
        }
    }

    /// Takes how many of the hold's witnesses have a row again.
    pub fn witnesses_returned(&mut self, found: usize) {
        self.hold.take_if(|hold| hold.cause == Cause::Vanished && found * 2 > hold.witnesses.len());
    }

    /// Judges a batch before it commits. `heard` lists the kinds of witnesses that are already in the evidence.
    pub fn weigh(&mut self, evidence: &Evidence, heard: &[bool], now: Millis) -> Verdict {
        if evidence.found > 0 {
            self.has_found_a_row = true;
            self.lift(Cause::NeverFound);
            self.accepted.retain(|&(cause, _)| cause != Cause::NeverFound);
        }
        if self.hold.as_ref().is_some_and(|hold| hold.cause != Cause::NeverFound) {
            return Verdict::Held;
        }
        let vanished = evidence.vanished.len();
        if vanished * 2 > evidence.cached && !self.is_accepted(Cause::Vanished, now) {
            if evidence.cached >= SIZEABLE {
                let reason = format!("{vanished} of {} cached rows have vanished from the source", evidence.cached);
                let witnesses = evidence.vanished.iter().step_by(vanished.div_ceil(SIZEABLE)).cloned().collect();
                self.hold = Some(Hold { cause: Cause::Vanished, reason, witnesses });
                return Verdict::Held;
            } else if !heard.contains(&true) {
                return Verdict::CallWitnesses { cached: true };
            }
        }
        if !self.has_found_a_row && evidence.missing > 0 && !self.is_accepted(Cause::NeverFound, now) {
            if !heard.contains(&false) {
                return Verdict::CallWitnesses { cached: false };
            } else if evidence.missing >= SIZEABLE {
                let reason = format!("the query has never found a row, for any of {} listed ids", evidence.missing);
                self.hold.get_or_insert(Hold { cause: Cause::NeverFound, reason, witnesses: Vec::new() });
                return Verdict::Held;
            }
        }
        // A batch of sampled ids says nothing about the list, which may have shrunk or reached a window's edge.
        if self.is_held_for(Cause::NeverFound) && !heard.contains(&false) {
            return Verdict::CallWitnesses { cached: false };
        }
        self.lift(Cause::NeverFound);
        Verdict::Commit
    }
}

/// Counts the markers that sampled and read-through traffic holds in Redis, so that a scan cannot fill it.
#[derive(Default)]
pub struct MarkerCap {
    expiries: hashbrown::HashMap<Id, Millis>,
    pruned_at: Millis,
}

impl MarkerCap {
    pub fn admit(&mut self, id: &Id, expires: Millis, most: usize, now: Millis) -> bool {
        if self.expiries.len() >= most && now - self.pruned_at >= SECOND / 4 {
            self.expiries.retain(|_, expires| *expires > now);
            self.pruned_at = now;
        }
        let fits = self.expiries.len() < most || self.expiries.contains_key(id);
        if fits {
            self.expiries.insert(id.clone(), expires);
        }
        fits
    }
}
