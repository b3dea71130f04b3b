//! The steady clock that schedules work, and durations as people write them.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use jiff::{SignedDuration, Span, SpanRelativeTo, Timestamp};

/// A length of time, or an instant on the steady clock.
pub type Millis = i64;

pub const SECOND: Millis = 1000;
pub const MINUTE: Millis = 60 * SECOND;
pub const HOUR: Millis = 60 * MINUTE;
pub const DAY: Millis = 24 * HOUR;
/// Later than any instant, with room left for arithmetic.
pub const NEVER: Millis = i64::MAX / 4;

static START: LazyLock<(Instant, Millis)> = LazyLock::new(|| (Instant::now(), Timestamp::now().as_millisecond()));
static STEP: AtomicI64 = AtomicI64::new(0);

/// The steady clock: Unix time when the process started, plus the time it has run. Setting the date cannot delay a
/// renewal.
pub fn now() -> Millis {
    let (instant, unix) = *START;
    unix + instant.elapsed().as_millis() as Millis
}

/// Wall clock minus steady clock.
pub fn step() -> Millis {
    STEP.load(Relaxed)
}

pub fn steady(at: Timestamp) -> Millis {
    at.as_millisecond() - STEP.load(Relaxed)
}

pub fn wall(at: Millis) -> Timestamp {
    Timestamp::from_millisecond(at + STEP.load(Relaxed)).unwrap_or(Timestamp::MAX)
}

/// Brings [`steady`] and [`wall`] up to date after a suspend or a clock step, and says whether there was one.
pub fn follow_wall_clock() -> bool {
    let (before, wall, after) = (now(), Timestamp::now().as_millisecond(), now());
    let stepped = after - before < 5 && (wall - after - STEP.load(Relaxed)).abs() > 50;
    if stepped {
        STEP.store(wall - after, Relaxed);
    }
    stepped
}

pub fn shift(at: Timestamp, by: Millis) -> Timestamp {
    let limit = if by < 0 { Timestamp::MIN } else { Timestamp::MAX };
    at.checked_add(SignedDuration::from_millis(by)).unwrap_or(limit)
}

pub fn duration(length: Millis) -> Duration {
    Duration::from_millis(length.clamp(0, 365 * DAY) as u64)
}

pub async fn sleep(length: Millis) {
    tokio::time::sleep(duration(length)).await;
}

/// Reads `500ms`, `10m`, `1h 30m` or `7d`.
pub fn parse(text: &str) -> Result<Millis, String> {
    let length = text.trim().parse::<Span>().and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()));
    match length.map(|length| length.as_millis()) {
        Ok(length) if (0..=i128::from(366 * DAY)).contains(&length) => Ok(length as Millis),
        Ok(_) => Err(format!("{text:?} is negative or longer than a year")),
        Err(_) => Err(format!("{text:?} is not a duration")),
    }
}

/// The two largest units of a length of time: `1h 30m`, `2.5s`.
pub fn human(length: Millis) -> String {
    let length = length.max(0);
    for (large, small, names) in [(DAY, HOUR, ("d", "h")), (HOUR, MINUTE, ("h", "m")), (MINUTE, SECOND, ("m", "s"))] {
        match (length / large, length % large / small) {
            (0, _) => {}
            (whole, 0) => return format!("{whole}{}", names.0),
            (whole, rest) => return format!("{whole}{} {rest}{}", names.0, names.1),
        }
    }
    if length < SECOND { format!("{length}ms") } else { format!("{}s", (length / 100) as f64 / 10.0) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_durations_as_people_type_them() {
        for (text, length) in [("500ms", 500), ("10m", 10 * MINUTE), (" 1h 30m ", 90 * MINUTE), ("7d", 7 * DAY)] {
            assert_eq!(parse(text), Ok(length));
            assert_eq!(parse(&human(length)), Ok(length));
        }
        assert_eq!(parse("1.5s"), Ok(1500));
        assert_eq!(parse("10 minutes"), Ok(10 * MINUTE));
        for text in ["10", "", "-5s", "1 month", "soon", "400d"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
