//! Instants and cron expressions as people write them, in a zone.

use croner::Cron;
use croner::parser::{CronParser, FixedTimeRule, Seconds, Year};
use jiff::civil::DateTime;
use jiff::tz::{AmbiguousOffset, TimeZone};
use jiff::{Timestamp, ZonedDateTime};

pub const ADD_ZONE: &str = "Add a timezone, such as \"Asia/Shanghai\"";

/// Reads `2027-11-11 00:00` in `zone`, or a time with its own offset. The error is a cause and a remedy.
pub fn parse_time(text: &str, zone: Option<&TimeZone>) -> Result<Timestamp, (String, &'static str)> {
    let text = text.trim();
    if let Ok(instant) = text.parse() {
        return Ok(instant);
    }
    let local: DateTime =
        text.parse().map_err(|_| (format!("{text:?} is not a time"), "Write it as \"2027-11-11 00:00\""))?;
    let zone = zone.ok_or_else(|| (format!("{text:?} has no zone"), ADD_ZONE))?;
    let name = zone.iana_name().unwrap_or("this zone");
    let instant = zone.to_ambiguous_timestamp(local);
    match instant.offset() {
        AmbiguousOffset::Gap { .. } => {
            Err((format!("{text:?} does not exist in {name}: the clocks skip it"), "Choose a time outside the gap"))
        }
        _ => instant.earlier().map_err(|error| (error.to_string(), "Choose a nearer time")),
    }
}

pub struct Recurrence {
    cron: Box<Cron>,
    zone: TimeZone,
}

impl Recurrence {
    pub fn parse(text: &str, zone: TimeZone) -> Result<Self, String> {
        // In crontab, day and weekday are alternatives, unless either starts with a star.
        let starred = text.split_whitespace().rev().step_by(2).take(2).any(|field| field.starts_with('*'));
        let parser = CronParser::builder()
            .seconds(Seconds::Optional)
            .year(Year::Disallowed)
            .dom_and_dow(starred)
            .fixed_time_rule(FixedTimeRule::All)
            .build();
        let cron = parser.parse(text).map_err(|error| format!("{text:?} is not a cron expression: {error}"))?;
        let recurrence = Self { cron: Box::new(cron), zone };
        match recurrence.after(Timestamp::UNIX_EPOCH) {
            Some(_) => Ok(recurrence),
            None => Err(format!("{text:?} never comes")),
        }
    }

    pub fn after(&self, at: Timestamp) -> Option<Timestamp> {
        Some(self.cron.find_next_occurrence(&self.whole_second(at)?, false).ok()?.timestamp())
    }

    /// The last occurrence at or before `at`.
    pub fn latest(&self, at: Timestamp) -> Option<Timestamp> {
        Some(self.cron.find_previous_occurrence(&self.whole_second(at)?, true).ok()?.timestamp())
    }

    fn whole_second(&self, at: Timestamp) -> Option<ZonedDateTime> {
        Some(Timestamp::from_second(at.as_second()).ok()?.to_zoned_datetime(self.zone.clone()))
    }
}

pub enum Times {
    Once(Timestamp),
    Recurring(Recurrence),
}

impl Times {
    pub fn after(&self, now: Timestamp) -> Option<Timestamp> {
        match self {
            Self::Once(at) => (*at > now).then_some(*at),
            Self::Recurring(recurrence) => recurrence.after(now),
        }
    }

    pub fn latest(&self, now: Timestamp) -> Option<Timestamp> {
        match self {
            Self::Once(at) => (*at <= now).then_some(*at),
            Self::Recurring(recurrence) => recurrence.latest(now),
        }
    }
}
