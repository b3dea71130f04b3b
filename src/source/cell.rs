//! One value of one row, exactly as the database holds it.

use std::borrow::Cow;
use std::fmt::Write;

use compact_str::{CompactString, ToCompactString};
use jiff::Timestamp;
use jiff::civil::DateTime;

// With a tag of one byte, each move of a cell is an unaligned copy that stalls the processor.
#[repr(u64)]
#[derive(Debug, Clone, PartialEq)]
pub enum Cell<'a> {
    Null,
    Bool(bool),
    Int(i64),
    UInt(u64),
    F32(f32),
    F64(f64),
    /// Digits with their scale, or `NaN` or an infinity.
    Decimal(CompactString),
    /// Also whatever has no better form than its usual spelling: dates, times of day, UUIDs, zero dates.
    Text(Cow<'a, str>),
    Bytes(&'a [u8]),
    Json(&'a str),
    Instant(Timestamp),
    /// A date and time in no zone.
    Local(DateTime),
    /// An instant in the last day of year 9999, which [`Timestamp`] cannot hold, as the clock reads at an offset.
    Far(DateTime, jiff::tz::Offset),
    Array(Vec<Cell<'a>>),
    /// Fails the row, unless the column is omitted.
    Unreadable(&'static str),
}

impl<'a> Cell<'a> {
    pub fn text(bytes: &'a [u8]) -> Self {
        str::from_utf8(bytes).map_or(Self::Unreadable("is not UTF-8 text"), |text| Self::Text(text.into()))
    }

    /// Appends the cell as it appears in a key, and says whether it can appear in one.
    pub fn write_id(&self, id: &mut CompactString) -> bool {
        match self {
            Self::Int(number) => id.push_str(itoa::Buffer::new().format(*number)),
            Self::UInt(number) => id.push_str(itoa::Buffer::new().format(*number)),
            Self::Decimal(digits) => match digits.split_once('.') {
                Some((whole, fraction)) if fraction.bytes().all(|digit| digit == b'0') => id.push_str(whole),
                _ => id.push_str(digits),
            },
            Self::Text(text) => id.push_str(text),
            Self::Bytes(bytes) => return Self::text(bytes).write_id(id),
            Self::Bool(value) => id.push_str(&value.to_compact_string()),
            Self::F64(number) => return write!(id, "{number}").is_ok(),
            _ => return false,
        }
        true
    }

    pub fn number(&self) -> Option<f64> {
        match self {
            Self::Int(number) => Some(*number as f64),
            Self::UInt(number) => Some(*number as f64),
            Self::F32(number) => number.to_compact_string().parse().ok(),
            Self::F64(number) => Some(*number),
            Self::Decimal(digits) => digits.parse().ok(),
            _ => None,
        }
    }

    /// Differs whenever the value does, bar a collision.
    pub fn digest(&self) -> u64 {
        match self {
            Self::Int(number) => xxhash_rust::xxh3::xxh3_64(&number.to_le_bytes()),
            _ => xxhash_rust::xxh3::xxh3_64(compact_str::format_compact!("{self:?}").as_bytes()),
        }
    }
}

/// `HH:MM:SS`, with a fraction if there is one. Databases allow 24 hours and more.
pub fn time_of_day(micros: u64) -> String {
    let seconds = micros / 1_000_000;
    let fraction = format!(".{:06}", micros % 1_000_000);
    format!(
        "{:02}:{:02}:{:02}{}",
        seconds / 3600,
        seconds / 60 % 60,
        seconds % 60,
        fraction.trim_end_matches('0').trim_end_matches('.')
    )
}
