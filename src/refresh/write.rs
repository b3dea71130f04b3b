//! From an observation and a row to a Redis operation, for every kind of pass.

use std::borrow::Cow;
use std::num::NonZeroU64;

use jiff::Timestamp;

use super::Keeper;
use super::decide::{self, Action, Case, Standing, Wanted, decide, provisional_until};
use crate::cache::{Content, Expiry, Fence, Observation, Op};
use crate::scheduler::{Item, Seen, Terms};
use crate::time::{self, Millis, NEVER};
use crate::value::{self, Encoder, Held};

/// An observation, understood.
pub struct Found<'a> {
    pub observation: &'a Observation,
    /// None if the key is absent. The error is why the value is foreign.
    pub held: Option<Result<Held<'a>, String>>,
}

impl<'a> Found<'a> {
    pub fn own(&self) -> Option<&Held<'a>> {
        self.held.as_ref()?.as_ref().ok()
    }

    pub fn digest(&self) -> Option<NonZeroU64> {
        self.own().map(|held| value::digest(&held.data))
    }

    pub fn logical(&self) -> Option<Millis> {
        self.own()?.logical.map(|at| Timestamp::from_millisecond(at).map_or(NEVER, time::steady))
    }

    pub fn seen(&self) -> Seen {
        seen(self.observation.expiry, self.logical())
    }

    /// Compares with `ours`, the data that should be there if there is a row. A value that keepwarm confirmed as `known`
    /// is never foreign, even if the cache's settings have changed since. The error is why it is.
    pub fn compare(
        &self,
        encoder: &Encoder,
        ours: Option<&[u8]>,
        known: Option<NonZeroU64>,
        sample: Option<&[u8]>,
    ) -> Result<Standing, String> {
        let Some(held) = &self.held else { return Ok(Standing::Absent) };
        let held = held.as_ref().map_err(String::clone)?;
        if ours.map_or(held.is_marker, |ours| ours == &*held.data) {
            return Ok(Standing::Same);
        }
        if let Some(reason) =
            (!held.is_marker && known != self.digest()).then(|| encoder.foreign(&held.data, ours.or(sample))).flatten()
        {
            return Err(reason);
        }
        // What the application wrote in its own spelling is left as it is.
        let is_equivalent =
            !held.is_marker && ours.is_some_and(|ours| encoder.differences(&held.data, ours).is_empty());
        Ok(if is_equivalent { Standing::Same } else { Standing::Differs })
    }
}

pub fn seen(expiry: Expiry, logical: Option<Millis>) -> Seen {
    match logical {
        _ if expiry.is_absent() => Seen::ABSENT,
        // A persistent key's stamp never moves, but a rewrite gives it another logical expiry.
        Some(logical) => Seen { stamp: (expiry.stamp + logical) as u32, expires: expiry.at().min(logical).max(1) },
        None => Seen { stamp: expiry.stamp as u32, expires: expiry.at().max(1) },
    }
}

/// What a write is to achieve.
pub struct Aim<'a> {
    pub standing: Standing,
    pub wanted: Wanted,
    /// The row's data, or the marker's.
    pub data: &'a [u8],
    pub target: Millis,
    pub confirming: Option<Millis>,
    pub is_sliding: bool,
    pub load_time: Millis,
}

impl<'a> Aim<'a> {
    /// A write that needs no confirming read.
    pub fn lasting(standing: Standing, wanted: Wanted, data: &'a [u8], target: Millis) -> Self {
        Self { standing, wanted, data, target, confirming: None, is_sliding: false, load_time: 0 }
    }
}

/// What will be in Redis if a write applies.
#[derive(Clone, Copy)]
pub struct Planned {
    pub action: Action,
    pub expiry: Expiry,
    pub logical: Option<Millis>,
}

impl Keeper {
    pub(super) fn understand<'a>(&self, observation: &'a Observation) -> Found<'a> {
        let held = match &observation.content {
            Content::Absent => None,
            Content::Stored(stored) => Some(self.cache.style.open(stored)),
            Content::OtherType(name) => Some(Err(format!("it is a Redis {name}, not a {}", self.kind().name()))),
        };
        Found { observation, held }
    }

    /// Each key's terms now, or None where a row read at `read_at` may no longer be written: the key may have been
    /// delisted or paused, or an edge may have passed, since its batch was cut.
    pub(super) fn terms_for_writing<'a>(
        &self,
        items: impl Iterator<Item = &'a Item>,
        read_at: Millis,
    ) -> Vec<Option<Terms>> {
        let may_write = !self.retired.is_cancelled() && !self.station.is_paused();
        let (agenda, now) = (self.agenda(), time::now());
        items.map(|item| agenda.may_write(item, read_at, now).filter(|_| may_write)).collect()
    }

    /// `fence` is asked for only when it is needed, since it hashes the value.
    pub(super) fn plan<'a>(
        &self,
        found: &Found<'a>,
        aim: &Aim<'a>,
        fence: impl FnOnce() -> Fence,
        now: Millis,
    ) -> (Planned, Option<Op<'a>>) {
        let (style, observed) = (&self.cache.style, found.observation.expiry);
        let envelope = style.envelope.as_ref().filter(|_| aim.wanted == Wanted::Row);
        let held_logical = found.logical();
        let target = envelope.map_or(aim.target, |envelope| envelope.grace.map_or(NEVER, |grace| aim.target + grace));
        let action =
            decide(&Case {
                standing: aim.standing,
                wanted: aim.wanted,
                holds_marker: found.own().is_some_and(|held| held.is_marker),
                expires: observed.at(),
                confirming: aim.confirming,
                is_sliding: aim.is_sliding,
                target,
                enough: if aim.wanted == Wanted::Row {
                    target.min(decide::enough(&self.cache.timing, aim.target, now))
                } else {
                    target
                },
                reseal: envelope.is_some()
                    && aim.confirming.is_none()
                    && held_logical.is_none_or(|logical| logical < aim.target),
                provisional_until: provisional_until(aim.target, aim.load_time, now)
                    .min(if aim.wanted == Wanted::Marker { aim.target.max(now + 300) } else { NEVER }),
            });
        let logical = envelope.map(|_| held_logical.map_or(aim.target, |held| held.max(aim.target)));
        let value =
            || logical.map_or(Cow::Borrowed(aim.data), |at| style.seal(aim.data, time::wall(at).as_millisecond()));
        // An expiry that is to stay as it is must not be rounded.
        let lasting =
            |until| if until == observed.at() && aim.confirming.is_none() { observed } else { observed.lasting(until) };
        let (expiry, logical, op) = match action {
            Action::Leave => (observed, held_logical, None),
            Action::Extend { until } => {
                let expiry = lasting(until);
                (
                    expiry,
                    held_logical,
                    Some(Op::Extend { held: found.observation.stored(), from: observed.stamp, to: expiry.stamp }),
                )
            }
            Action::Replace { until } => (
                lasting(until),
                logical,
                Some(Op::Replace { fence: fence(), value: value(), expiry: lasting(until).stamp }),
            ),
            Action::Provisional { until, .. } => {
                let expiry = observed.provisional(until);
                let op = match aim.standing {
                    Standing::Absent => Op::Fill { value: value(), expiry: expiry.stamp },
                    _ => Op::Replace { fence: Fence { stamp: None, ..fence() }, value: value(), expiry: expiry.stamp },
                };
                (expiry, logical, Some(op))
            }
            // Deleting is right whatever the expiry has become.
            Action::Delete => (observed, None, Some(Op::Delete { fence: Fence { stamp: None, ..fence() } })),
        };
        (Planned { action, expiry, logical }, op)
    }
}

impl Op<'_> {
    /// The bytes that this operation stores, if it stores any.
    pub(super) fn value(&self) -> Option<&[u8]> {
        match self {
            Op::Fill { value, .. } | Op::Replace { value, .. } => Some(value),
            _ => None,
        }
    }
}
