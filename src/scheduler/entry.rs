//! All that is remembered about one key. It fills one cache line, since there can be millions.

use std::num::NonZeroU64;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::Lane;
use crate::time::{Millis, SECOND};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Status {
    /// Not looked for in Redis yet.
    #[default]
    Unknown,
    Absent,
    /// In Redis, and not compared with the source.
    Unconfirmed,
    /// In Redis, and equal to the source at `read_at`. It may be a marker.
    Confirmed,
    /// The source has no row, and there is no marker to write.
    NoRow,
    Foreign,
    Failed,
}

#[derive(Clone, Copy)]
pub enum Flag {
    InFlight,
    Rescuing,
    /// Waiting to be looked at.
    Touched,
    Hot,
    /// A command or a reader waits for it.
    Awaited,
    Marker,
    /// Readers keep moving its expiry, so a fence on that would never pass.
    Sliding,
    /// It has had its extra read for this period.
    Rechecked,
    /// The application deleted or rewrote it since the last read.
    Disturbed,
    /// Only the read that is owed may happen, at its time.
    BackingOff,
    Staged,
    StageTried,
    Restage,
    Switching,
    Switched,
    /// The slot is free.
    Vacant,
}

#[derive(Default)]
pub struct Entry {
    /// Of the data that was confirmed, while that may still be in Redis.
    pub digest: Option<NonZeroU64>,
    /// When the last successful read began.
    pub read_at: Millis,
    /// Zero while the key is absent.
    pub expires: Millis,
    pub owed_at: Millis,
    /// Where the id is in the table's text.
    pub id_start: u32,
    pub id_length: u16,
    /// The low bits of the time of its one live timer.
    pub armed: u32,
    /// The low bits of the expiry on Redis's clock. It moves with any rewrite.
    pub stamp: u32,
    /// A digest of the version column, or zero.
    pub version: u32,
    /// Lower is hotter.
    pub rank: u32,
    /// Which set of rules lists it. Zero is none.
    pub group: u16,
    flags: u16,
    pub status: Status,
    /// A read that is owed at `owed_at`, besides the periodic ones.
    pub owed: Option<Lane>,
    pub queued: Option<Lane>,
    /// Grows with each delete, conflict or failure in a row, and lengthens the wait before the next read.
    pub churn: u8,
    /// keepwarm's own writes, less the tracking notices seen. Below zero, someone else wrote.
    pub echoes: i8,
    /// Changes with each pass, so that a look that was overtaken by one is discarded.
    pub epoch: u8,
}

const _: () = assert!(size_of::<Entry>() == 64);

impl Entry {
    pub fn with_id(span: Range<usize>) -> Self {
        let id_start = u32::try_from(span.start).expect("a cache's ids fit in 4 GiB");
        Self { id_start, id_length: span.len() as u16, ..Self::default() }
    }

    pub fn is(&self, flag: Flag) -> bool {
        self.flags & 1 << flag as u16 != 0
    }

    pub fn set(&mut self, flag: Flag, on: bool) {
        self.flags = self.flags & !(1 << flag as u16) | u16::from(on) << flag as u16;
    }

    /// Clears a flag, and says whether it was set.
    pub fn take(&mut self, flag: Flag) -> bool {
        let was = self.is(flag);
        self.set(flag, false);
        was
    }

    pub fn is_present(&self) -> bool {
        self.expires > 0
    }

    pub fn lacks_row(&self) -> bool {
        self.status == Status::NoRow || self.is(Flag::Marker)
    }

    pub fn owe(&mut self, lane: Lane, at: Millis) {
        self.owed_at = if self.owed.is_some() { self.owed_at.min(at) } else { at };
        self.owed = Some(self.owed.map_or(lane, |owed| owed.min(lane)));
    }

    /// Owes a read, and allows no other before it.
    pub fn wait_for(&mut self, lane: Lane, at: Millis) {
        self.owe(lane, at);
        self.set(Flag::BackingOff, true);
    }

    /// Counts a setback and gives the wait that it earns: none for the first `free`, then doubling from 50 ms.
    pub fn back_off(&mut self, free: u8, longest: Millis) -> Millis {
        self.churn = self.churn.saturating_add(1);
        self.churn.checked_sub(free + 1).map_or(0, |doublings| (50 << doublings.min(12)).min(longest))
    }

    /// The wait before reacting to the application. A key that is deleted all the time settles at about one refill
    /// a second, and one that has been quiet is refilled at once.
    pub fn debounce(&mut self, now: Millis) -> Millis {
        self.churn = self.churn.saturating_sub(((now - self.read_at) / 250).clamp(0, 255) as u8);
        self.back_off(3, 2 * SECOND)
    }
}
