//! The bounded queue, the workers, the budget and the pass.
//!
//! A [`Station`] stands for a source and a [`Keeper`] for a cache. The station's [`dispatch`] loop cuts the most urgent
//! batch from its keepers and runs a [`pass`] over it. Each keeper's [`watch`] loop does what needs only Redis.
//! The choices are made in [`decide`], [`guard`], [`breaker`] and [`matching`], which do no I/O.

mod bloom;
mod breaker;
mod budget;
mod commit;
mod copies;
mod counter;
mod decide;
mod dispatch;
mod errand;
mod guard;
mod inspect;
mod keeper;
mod load;
mod lock;
mod matching;
mod pass;
mod reader;
mod stage;
mod station;
mod streak;
mod vet;
mod vouched;
mod watch;
mod write;

pub use budget::{Budget, Limits};
pub use counter::Counter;
pub use errand::Errand;
pub use guard::{Cause, Guard, Hold};
pub use inspect::{Finding, Presence, Verdict};
pub use keeper::Keeper;
pub use reader::Reader;
pub use station::{LATENCY_BOUNDS, Station, Traffic};
pub use streak::Failure;

#[cfg(test)]
mod tests;
