//! What the application saw, and whether that keeps the promises. It knows nothing of how keepwarm works.

use std::collections::HashMap;

use crate::rig::{BATCH, BUSY, Fault, MISSING, QUIET, RATE};
use crate::support::busiest_second;

/// How long an unconfirmed value may live.
const PROVISIONAL: f64 = 10.0;
/// How long "at once" may take on a busy machine.
const AT_ONCE: f64 = 2.0;

pub struct Read {
    pub id: u64,
    pub began: f64,
    pub ended: f64,
    pub seen: Seen,
}

pub enum Seen {
    Absent,
    Marker,
    Row { version: u64, ttl: f64 },
}

/// A commit, and the time by which its key had been deleted.
pub struct Invalidation {
    pub id: u64,
    pub version: u64,
    pub done: f64,
}

/// From a fault's start until all was well again.
pub struct Spell {
    pub fault: Fault,
    pub began: f64,
    pub ended: f64,
}

#[derive(Default)]
pub struct History {
    pub reads: Vec<Read>,
    pub invalidations: Vec<Invalidation>,
    pub spells: Vec<Spell>,
    /// As the database counted them.
    pub queries: Vec<(f64, u64)>,
}

impl History {
    pub fn violations(&self) -> Vec<String> {
        let mut by_id = HashMap::<u64, Vec<&Invalidation>>::new();
        self.invalidations.iter().for_each(|invalidation| by_id.entry(invalidation.id).or_default().push(invalidation));
        let mut found = Vec::new();
        for read in &self.reads {
            let during = || {
                self.spells
                    .iter()
                    .filter(|spell| spell.began <= read.ended && read.began <= spell.ended + AT_ONCE)
                    .map(|spell| spell.fault)
            };
            let violation = match read.seen {
                Seen::Marker if read.id <= BUSY + QUIET - MISSING => Some("a false marker".to_owned()),
                Seen::Absent if read.id > BUSY && !during().any(Fault::forces_lapses) => {
                    Some("a lapse that no fault forced".to_owned())
                }
                Seen::Row { version, ttl } => {
                    let later = by_id
                        .get(&read.id)
                        .and_then(|all| all.get(all.partition_point(|invalidation| invalidation.version <= version)));
                    let allowed = if during().next().is_some() { PROVISIONAL + AT_ONCE } else { AT_ONCE };
                    let age = later.map(|invalidation| read.began - invalidation.done).filter(|age| *age > 0.0);
                    age.filter(|age| ttl > PROVISIONAL || *age > allowed)
                        .map(|age| format!("version {version} with a TTL of {ttl}s, {age:.2}s after its invalidation"))
                }
                _ => None,
            };
            found.extend(violation.map(|what| {
                format!("id {} at {:.3} during {:?}: {what}", read.id, read.began, during().collect::<Vec<_>>())
            }));
        }
        let busiest = busiest_second(&self.queries);
        found.extend(
            (busiest > RATE + BATCH).then(|| format!("the database was asked for {busiest} ids in one second")),
        );
        found
    }
}

#[test]
fn the_checker_catches_each_kind_of_violation() {
    let read = |id, seen| Read { id, began: 100.0, ended: 100.0, seen };
    let history = History {
        reads: vec![
            read(1, Seen::Row { version: 1, ttl: 50.0 }),
            read(1, Seen::Row { version: 1, ttl: 5.0 }),
            read(2, Seen::Marker),
            read(BUSY + 1, Seen::Absent),
        ],
        invalidations: vec![Invalidation { id: 1, version: 2, done: 99.9 }],
        spells: vec![Spell { fault: Fault::RestartDatabase, began: 99.0, ended: 101.0 }],
        queries: vec![(0.0, RATE), (0.9, BATCH + 1)],
    };
    assert_eq!(history.violations().len(), 4);
}
