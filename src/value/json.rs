//! One cell as JSON, or as the plain text of a raw value or a collection's element.

use std::io::Write;

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::civil::DateTime;
use jiff::fmt::strtime;
use jiff::tz::Offset;
use jiff::{SignedDuration, Timestamp};
use serde::de::IgnoredAny;

use super::{ColumnType, Decimals, Node, Spring, Style, Timestamps};
use crate::source::Cell;

/// Why a cell cannot be written. It completes "column x …".
pub type Unwritable = &'static str;

pub const ARRAY_LIST: &str = "java.util.ArrayList";

pub fn string(out: &mut Vec<u8>, text: &str) {
    // With no early exit this loop is vectorised, and most text needs no escape.
    if text.bytes().fold(false, |found, byte| found | (byte < b' ') | (byte == b'"') | (byte == b'\\')) {
        serialize(out, text);
    } else {
        out.push(b'"');
        out.extend_from_slice(text.as_bytes());
        out.push(b'"');
    }
}

fn serialize(out: &mut Vec<u8>, value: impl serde::Serialize) {
    serde_json::to_writer(out, &value).expect("a scalar serializes into memory");
}

/// Jackson's `["class", value]`, or just the value.
pub fn typed(
    out: &mut Vec<u8>,
    class: Option<&str>,
    value: impl FnOnce(&mut Vec<u8>) -> Result<(), Unwritable>,
) -> Result<(), Unwritable> {
    let Some(class) = class else { return value(out) };
    out.push(b'[');
    string(out, class);
    out.push(b',');
    value(out)?;
    out.push(b']');
    Ok(())
}

pub fn array<T>(
    out: &mut Vec<u8>,
    items: impl IntoIterator<Item = T>,
    mut write: impl FnMut(&mut Vec<u8>, T) -> Result<(), Unwritable>,
) -> Result<(), Unwritable> {
    out.push(b'[');
    for (index, item) in items.into_iter().enumerate() {
        out.extend((index > 0).then_some(b','));
        write(out, item)?;
    }
    out.push(b']');
    Ok(())
}

impl Style {
    /// `path` names the field, for Spring's `classes`.
    pub(super) fn write_json(
        &self,
        out: &mut Vec<u8>,
        cell: &Cell,
        as_type: Option<ColumnType>,
        path: &str,
    ) -> Result<(), Unwritable> {
        let class = |default: Option<&'static str>| {
            self.spring.as_ref().and_then(|spring| spring.classes.get(path).map(String::as_str).or(default))
        };
        match (cell, as_type) {
            (Cell::Null, _) => out.extend_from_slice(b"null"),
            (Cell::Array(items), _) => {
                let path = format!("{path}[]");
                typed(out, class(Some(ARRAY_LIST)), |out| {
                    array(out, items, |out, item| self.write_json(out, item, as_type, &path))
                })?;
            }
            (Cell::Text(text), Some(ColumnType::Json)) => self.nest(out, text.as_bytes(), path)?,
            (Cell::Bytes(bytes), Some(ColumnType::Json)) => self.nest(out, bytes, path)?,
            (Cell::Json(text), None | Some(ColumnType::Json)) => self.nest(out, text.as_bytes(), path)?,
            (Cell::Bytes(bytes), None) => string(out, &BASE64_STANDARD.encode(bytes)),
            _ => {
                let is_decimal =
                    matches!(cell, Cell::Decimal(_)) && as_type.is_none() && self.decimals == Decimals::Number;
                typed(out, class(is_decimal.then_some("java.math.BigDecimal")), |out| {
                    self.write_scalar(out, cell, as_type)
                })?;
            }
        }
        Ok(())
    }

    fn write_scalar(&self, out: &mut Vec<u8>, cell: &Cell, as_type: Option<ColumnType>) -> Result<(), Unwritable> {
        if let (Cell::Text(text), None) = (cell, as_type) {
            string(out, text);
            return Ok(());
        }
        let start = out.len();
        let is_literal = self.write_plain(out, cell, as_type)?;
        if !is_literal || as_type == Some(ColumnType::String) {
            let text = compact_str::CompactString::from_utf8(&out[start..]).map_err(|_| "is not UTF-8 text")?;
            out.truncate(start);
            string(out, &text);
        }
        Ok(())
    }

    /// Says whether the text is also a JSON number or boolean.
    pub(super) fn write_plain(
        &self,
        out: &mut Vec<u8>,
        cell: &Cell,
        as_type: Option<ColumnType>,
    ) -> Result<bool, Unwritable> {
        let mut put = |bytes: &[u8], is_literal| {
            out.extend_from_slice(bytes);
            Ok(is_literal)
        };
        match cell {
            Cell::Null => Err("is NULL"),
            Cell::Unreadable(cause) => Err(cause),
            Cell::Bool(value) => put(if *value { b"true" } else { b"false" }, true),
            _ if as_type == Some(ColumnType::Boolean) => {
                self.write_plain(out, &Cell::Bool(cell.number().ok_or("is not a number")? != 0.0), None)
            }
            Cell::Int(number) => put(itoa::Buffer::new().format(*number).as_bytes(), true),
            Cell::UInt(number) => put(itoa::Buffer::new().format(*number).as_bytes(), true),
            Cell::F32(number) => Ok(float(out, number, f64::from(*number))),
            Cell::F64(number) => Ok(float(out, number, *number)),
            Cell::Decimal(digits) => put(
                digits.as_bytes(),
                self.decimals == Decimals::Number && digits.ends_with(|c: char| c.is_ascii_digit()),
            ),
            Cell::Text(text) => put(text.as_bytes(), false),
            Cell::Json(text) => put(text.as_bytes(), false),
            Cell::Bytes(bytes) => put(bytes, false),
            Cell::Array(_) => self.write_json(out, cell, as_type, "").map(|()| false),
            Cell::Instant(instant) => self.write_instant(out, *instant),
            Cell::Far(local, offset) => self.write_clock(out, *local, Some(*offset)),
            Cell::Local(local) => match self.source_zone.as_ref().map(|zone| (zone, zone.to_timestamp(*local))) {
                None => self.write_clock(out, *local, None),
                Some((_, Ok(instant))) => self.write_instant(out, instant),
                Some((zone, Err(_))) => self.write_clock(out, *local, Some(zone.to_offset(Timestamp::MAX))),
            },
        }
    }

    fn write_instant(&self, out: &mut Vec<u8>, instant: Timestamp) -> Result<bool, Unwritable> {
        if let Timestamps::Pattern(pattern) = &self.timestamps {
            return strftime(out, pattern, &instant.to_zoned_datetime(self.zone.clone()));
        }
        // RFC 3339 offsets have no seconds, though zones had them before standard time.
        let offset = Offset::from_seconds(self.zone.to_offset(instant).seconds() / 60 * 60).unwrap_or(Offset::UTC);
        self.write_clock(out, offset.to_datetime(instant), Some(offset))
    }

    fn write_clock(&self, out: &mut Vec<u8>, local: DateTime, offset: Option<Offset>) -> Result<bool, Unwritable> {
        match &self.timestamps {
            Timestamps::Pattern(pattern) => strftime(out, pattern, local),
            Timestamps::EpochMillis => {
                let offset = SignedDuration::from_secs(
                    offset.ok_or("has no zone, and the source has no timezone")?.seconds().into(),
                );
                let since_epoch = local.duration_since(jiff::civil::date(1970, 1, 1).at(0, 0, 0, 0)) - offset;
                serialize(out, since_epoch.as_nanos().div_euclid(1_000_000));
                Ok(true)
            }
            Timestamps::Rfc3339 => {
                jiff::fmt::temporal::DateTimePrinter::new()
                    .print_datetime(&local, &mut *out)
                    .map_err(|_| "cannot be written as a time")?;
                match offset.map(|offset| offset.seconds() / 60) {
                    None => {}
                    Some(0) => out.push(b'Z'),
                    Some(minutes) => write!(
                        out,
                        "{}{:02}:{:02}",
                        if minutes < 0 { '-' } else { '+' },
                        minutes.abs() / 60,
                        minutes.abs() % 60
                    )
                    .expect("memory takes writes"),
                }
                Ok(false)
            }
        }
    }

    fn nest(&self, out: &mut Vec<u8>, json: &[u8], path: &str) -> Result<(), Unwritable> {
        const INVALID: Unwritable = "is not valid JSON";
        if let Some(spring) = &self.spring {
            return spring.nest(out, &Node::parse(json).ok_or(INVALID)?, path);
        }
        serde_json::from_str::<IgnoredAny>(str::from_utf8(json).map_err(|_| INVALID)?).map_err(|_| INVALID)?;
        // Databases space their JSON differently. Dropping the spaces leaves every number as it was written.
        let (mut in_string, mut escaped) = (false, false);
        out.extend(json.iter().filter(|&&byte| {
            (in_string, escaped) = (in_string ^ (byte == b'"' && !escaped), byte == b'\\' && !escaped);
            in_string || !byte.is_ascii_whitespace()
        }));
        Ok(())
    }
}

impl Spring {
    fn nest(&self, out: &mut Vec<u8>, node: &Node, path: &str) -> Result<(), Unwritable> {
        let class = self.classes.get(path).map(String::as_str);
        match node {
            Node::Scalar(text) => typed(out, class.filter(|_| *text != "null"), |out| {
                out.extend_from_slice(text.as_bytes());
                Ok(())
            }),
            Node::Array(items) => {
                let path = format!("{path}[]");
                typed(out, class.or(Some(ARRAY_LIST)), |out| array(out, items, |out, item| self.nest(out, item, &path)))
            }
            Node::Object(fields) => {
                // The class comes first and from the settings: a row's data must not choose what Jackson instantiates.
                out.extend_from_slice(b"{\"@class\":");
                string(out, class.unwrap_or("java.util.LinkedHashMap"));
                for (name, value) in fields.iter().filter(|(name, _)| name != "@class") {
                    out.push(b',');
                    string(out, name);
                    out.push(b':');
                    self.nest(out, value, &format!("{path}.{name}"))?;
                }
                out.push(b'}');
                Ok(())
            }
        }
    }
}

/// JSON has no NaN or infinity, so those become the strings that Jackson reads.
fn float(out: &mut Vec<u8>, number: impl serde::Serialize, wide: f64) -> bool {
    match wide {
        _ if wide.is_finite() => serialize(out, number),
        f64::INFINITY => out.extend_from_slice(b"Infinity"),
        f64::NEG_INFINITY => out.extend_from_slice(b"-Infinity"),
        _ => out.extend_from_slice(b"NaN"),
    }
    wide.is_finite()
}

fn strftime(out: &mut Vec<u8>, pattern: &str, time: impl Into<strtime::BrokenDownTime>) -> Result<bool, Unwritable> {
    time.into().format(pattern, out).map(|()| false).map_err(|_| "has no zone, which the timestamps pattern needs")
}
