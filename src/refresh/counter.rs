//! The kinds of writes that are counted for the metrics.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Counter {
    Filled,
    Extended,
    Replaced,
    Deleted,
    /// Extended without a read.
    Rescued,
    Switched,
    /// Stopped by its fence.
    Fenced,
    /// Refused by a full Redis.
    Refused,
}

impl Counter {
    pub const ALL: [(Self, &str); 8] = [
        (Self::Filled, "filled"),
        (Self::Extended, "extended"),
        (Self::Replaced, "replaced"),
        (Self::Deleted, "deleted"),
        (Self::Rescued, "rescued"),
        (Self::Switched, "switched"),
        (Self::Fenced, "fenced"),
        (Self::Refused, "refused"),
    ];
}
