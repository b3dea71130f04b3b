//! When each rule is active, as a pure function of `now`.
//!
//! Nothing here remembers whether a window has opened, so a restart, a suspend or a clock step cannot miss one.

mod alarm;
mod times;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};

use crate::time::{Millis, shift};
pub use alarm::Alarm;
pub use times::{ADD_ZONE, Recurrence, Times, parse_time};

/// A missing end is open: a rule with neither is always active.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Window {
    pub from: Option<Timestamp>,
    pub until: Option<Timestamp>,
}

pub enum Windows {
    Once(Window),
    Recurring { opens: Recurrence, duration: Millis },
}

pub struct Calendar {
    pub windows: Windows,
    pub lead: Millis,
    pub refresh_at: Vec<Times>,
    /// UTC if the rule names none.
    pub zone: TimeZone,
    pub has_zone: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    Waiting,
    /// Warming for a window that has not opened.
    Lead,
    Open,
    Ended,
}

impl Phase {
    pub fn is_active(self) -> bool {
        matches!(self, Self::Lead | Self::Open)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Waiting => "waiting",
            Self::Lead => "lead",
            Self::Open => "open",
            Self::Ended => "ended",
        }
    }
}

impl Calendar {
    /// The window that is open at `now`, or else the next one.
    pub fn window(&self, now: Timestamp) -> Option<Window> {
        match &self.windows {
            Windows::Once(window) => window.until.is_none_or(|until| now < until).then_some(*window),
            Windows::Recurring { opens, duration } => {
                opens.after(shift(now, -duration)).map(|from| recurring(from, *duration))
            }
        }
    }

    /// The window that closed last, at or before `now`.
    pub fn closed(&self, now: Timestamp) -> Option<Window> {
        match &self.windows {
            Windows::Once(window) => window.until.is_some_and(|until| until <= now).then_some(*window),
            Windows::Recurring { opens, duration } => {
                opens.latest(shift(now, -duration)).map(|from| recurring(from, *duration))
            }
        }
    }

    /// The open window and those after it.
    pub fn coming(&self, now: Timestamp) -> impl Iterator<Item = Window> {
        std::iter::successors(self.window(now), |window| self.window(window.until?))
    }

    /// The instant whose rows matter: the opening if that is still to come, and otherwise now.
    pub fn opening_or(&self, now: Timestamp) -> Timestamp {
        self.window(now).and_then(|window| window.from).map_or(now, |from| from.max(now))
    }

    pub fn phase(&self, now: Timestamp) -> Phase {
        match self.window(now).map(|window| window.from) {
            None => Phase::Ended,
            Some(Some(from)) if now < shift(from, -self.lead) => Phase::Waiting,
            Some(Some(from)) if now < from => Phase::Lead,
            Some(_) => Phase::Open,
        }
    }

    /// The latest `refresh_at` that has come.
    pub fn last_refresh(&self, now: Timestamp) -> Option<Timestamp> {
        self.refresh_at.iter().filter_map(|times| times.latest(now)).max()
    }

    /// The next instant at which any of the answers above changes.
    pub fn next_change(&self, now: Timestamp) -> Option<Timestamp> {
        let Window { from, until } = self.window(now).unwrap_or_default();
        let edges = [from.map(|from| shift(from, -self.lead)), from, until];
        let refreshes = self.refresh_at.iter().map(|times| times.after(now));
        edges.into_iter().chain(refreshes).flatten().filter(|&edge| edge > now).min()
    }
}

fn recurring(from: Timestamp, duration: Millis) -> Window {
    Window { from: Some(from), until: Some(shift(from, duration)) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::{DAY, HOUR, MINUTE};

    fn calendar(cron: &str, zone: &str) -> Calendar {
        let zone = TimeZone::get(zone).unwrap();
        let opens = Recurrence::parse(cron, zone.clone()).unwrap();
        Calendar {
            windows: Windows::Recurring { opens, duration: 10 * MINUTE },
            lead: 5 * MINUTE,
            refresh_at: vec![],
            zone,
            has_zone: true,
        }
    }

    fn openings(cron: &str, zone: &str, after: &str, count: usize) -> Vec<String> {
        calendar(cron, zone).coming(after.parse().unwrap()).take(count).map(|w| w.from.unwrap().to_string()).collect()
    }

    #[test]
    fn a_skipped_time_opens_when_the_gap_ends() {
        assert_eq!(
            openings("30 2 * * *", "America/New_York", "2027-03-13T00:00Z", 3),
            ["2027-03-13T07:30:00Z", "2027-03-14T07:00:00Z", "2027-03-15T06:30:00Z"]
        );
    }

    #[test]
    fn a_repeated_time_opens_the_first_time_only() {
        assert_eq!(
            openings("30 1,12 * * *", "America/New_York", "2027-11-07T00:00Z", 3),
            ["2027-11-07T05:30:00Z", "2027-11-07T17:30:00Z", "2027-11-08T06:30:00Z"]
        );
    }

    #[test]
    fn fields_mean_what_they_mean_in_crontab() {
        let days = |cron| {
            openings(cron, "UTC", "2027-01-02T12:00Z", 3).iter().map(|at| at[5..10].to_owned()).collect::<Vec<_>>()
        };
        assert_eq!(days("0 0 13 * FRI"), ["01-08", "01-13", "01-15"], "day and weekday are alternatives");
        assert_eq!(days("0 0 */2 * FRI"), ["01-15", "01-29", "02-05"], "unless one starts with a star");
        assert_eq!(days("0 0 * * 0"), days("0 0 * * 7"));
        assert_eq!(days("0 0 * * 1")[0], "01-04");
        assert_eq!(openings("15 0 20 * * *", "UTC", "2027-01-02T12:00Z", 1), ["2027-01-02T20:00:15Z"]);
    }

    #[test]
    fn the_phase_changes_only_at_announced_instants() {
        let mut rng = fastrand::Rng::with_seed(7);
        for start in ["2027-03-27T00:00Z", "2027-10-30T00:00Z"] {
            let calendar = calendar("30 2 * * *", "Europe/Berlin");
            for _ in 0..500 {
                let now = shift(start.parse().unwrap(), rng.i64(0..2) * DAY + rng.i64(0..3 * HOUR));
                let change = calendar.next_change(now).unwrap();
                assert_eq!(calendar.phase(shift(change, -1)), calendar.phase(now), "{now}");
                assert_ne!(calendar.phase(change), calendar.phase(now), "{now}");
                let closed = calendar.closed(now).unwrap().until.unwrap();
                assert_eq!(calendar.window(closed), calendar.window(now), "{now}");
            }
        }
    }
}
