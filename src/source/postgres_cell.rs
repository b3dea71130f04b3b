//! PostgreSQL's binary values to cells. sqlx's own types cannot hold NaN, infinite dates or every NUMERIC.

use bytes::Buf;
use compact_str::CompactString;
use jiff::civil::date;
use jiff::{SignedDuration, Timestamp};
use sqlx::TypeInfo;
use sqlx::postgres::{PgTypeInfo, PgTypeKind};

use super::cell::time_of_day;
use super::{Cell, ColumnKind};

/// PostgreSQL counts from 2000-01-01.
const EPOCH_MICROS: i64 = 946_684_800_000_000;

pub enum Decoder {
    Bool,
    Int,
    Oid,
    Float,
    Numeric,
    Text,
    Bytes,
    Json,
    Jsonb,
    Uuid,
    Date,
    Time,
    Local,
    Instant,
    Array(Box<Decoder>),
    Unsupported,
}

impl Decoder {
    pub fn of(info: &PgTypeInfo) -> Self {
        match info.kind() {
            PgTypeKind::Enum(_) => Self::Text,
            PgTypeKind::Domain(base) => Self::of(base),
            PgTypeKind::Array(element) => match Self::of(element) {
                Self::Unsupported => Self::Unsupported,
                element => Self::Array(Box::new(element)),
            },
            _ => match info.name().to_uppercase().as_str() {
                "BOOL" => Self::Bool,
                "INT2" | "INT4" | "INT8" => Self::Int,
                "OID" => Self::Oid,
                "FLOAT4" | "FLOAT8" => Self::Float,
                "NUMERIC" => Self::Numeric,
                "TEXT" | "VARCHAR" | "CHAR" | "\"CHAR\"" | "NAME" | "CITEXT" | "XML" | "UNKNOWN" => Self::Text,
                "BYTEA" => Self::Bytes,
                "JSON" => Self::Json,
                "JSONB" => Self::Jsonb,
                "UUID" => Self::Uuid,
                "DATE" => Self::Date,
                "TIME" => Self::Time,
                "TIMESTAMP" => Self::Local,
                "TIMESTAMPTZ" => Self::Instant,
                _ => Self::Unsupported,
            },
        }
    }

    pub fn kind(&self) -> ColumnKind {
        match self {
            Self::Int | Self::Oid => ColumnKind::Integer,
            Self::Numeric => ColumnKind::Decimal,
            Self::Text => ColumnKind::Text,
            Self::Bytes => ColumnKind::Bytes,
            Self::Json | Self::Jsonb => ColumnKind::Json,
            Self::Uuid => ColumnKind::Uuid,
            Self::Local => ColumnKind::Local,
            Self::Unsupported => ColumnKind::Unsupported,
            _ => ColumnKind::Other,
        }
    }

    // Inlined, since handing a cell up through calls costs as much as decoding it.
    #[inline(always)]
    pub fn decode<'a>(&self, bytes: &'a [u8]) -> Cell<'a> {
        let Some(cell) = self.try_decode(bytes) else {
            return Cell::Unreadable("is out of the range that can be written");
        };
        cell
    }

    #[inline(always)]
    fn try_decode<'a>(&self, mut bytes: &'a [u8]) -> Option<Cell<'a>> {
        let text = |text: String| Cell::Text(text.into());
        Some(match self {
            Self::Bool => Cell::Bool(bytes == [1]),
            Self::Int => Cell::Int(match bytes.len() {
                2 => bytes.get_i16().into(),
                4 => bytes.get_i32().into(),
                _ => bytes.try_get_i64().ok()?,
            }),
            Self::Oid => Cell::Int(bytes.try_get_u32().ok()?.into()),
            Self::Float if bytes.len() == 4 => Cell::F32(bytes.get_f32()),
            Self::Float => Cell::F64(bytes.try_get_f64().ok()?),
            Self::Numeric => Cell::Decimal(numeric(bytes)?),
            Self::Text => Cell::text(bytes),
            Self::Bytes => Cell::Bytes(bytes),
            Self::Json => Cell::Json(str::from_utf8(bytes).ok()?),
            Self::Jsonb => Cell::Json(str::from_utf8(bytes.strip_prefix(&[1])?).ok()?),
            Self::Uuid => text(
                [0..4, 4..6, 6..8, 8..10, 10..16]
                    .map(|part| hex::encode(bytes.get(part).unwrap_or_default()))
                    .join("-"),
            ),
            Self::Date => match bytes.try_get_i32().ok()? {
                i32::MAX => text("infinity".into()),
                i32::MIN => text("-infinity".into()),
                days => text(
                    date(2000, 1, 1).checked_add(SignedDuration::from_hours(i64::from(days) * 24)).ok()?.to_string(),
                ),
            },
            Self::Time => text(time_of_day(bytes.try_get_u64().ok()?)),
            Self::Local | Self::Instant => match bytes.try_get_i64().ok()? {
                i64::MAX => text("infinity".into()),
                i64::MIN => text("-infinity".into()),
                micros => {
                    let local =
                        || date(2000, 1, 1).at(0, 0, 0, 0).checked_add(SignedDuration::from_micros(micros)).ok();
                    match (self, Timestamp::from_microsecond(micros.checked_add(EPOCH_MICROS)?)) {
                        (Self::Local, _) => Cell::Local(local()?),
                        (_, Ok(instant)) => Cell::Instant(instant),
                        // 9999-12-31, a common "never", is past the last instant that has a date in every zone.
                        (_, Err(_)) => Cell::Far(local()?, jiff::tz::Offset::UTC),
                    }
                }
            },
            Self::Array(element) => {
                let dimensions = bytes.try_get_u32().ok()?;
                bytes = bytes.get(8..)?;
                let lengths: Vec<u32> =
                    (0..dimensions).map(|_| Some((bytes.try_get_u64().ok()? >> 32) as u32)).collect::<Option<_>>()?;
                element.elements(&lengths, &mut bytes)?
            }
            Self::Unsupported => Cell::Unreadable("has a type that must be cast to text in the query"),
        })
    }

    fn elements<'a>(&self, lengths: &[u32], bytes: &mut &'a [u8]) -> Option<Cell<'a>> {
        let Some((&length, inner)) = lengths.split_first() else { return Some(Cell::Array(Vec::new())) };
        let next = |_| match inner {
            [] => match usize::try_from(bytes.try_get_i32().ok()?) {
                Ok(size) => Some(self.decode(bytes.split_off(..size)?)),
                Err(_) => Some(Cell::Null),
            },
            _ => self.elements(inner, bytes),
        };
        (0..length).map(next).collect::<Option<_>>().map(Cell::Array)
    }
}

/// A NUMERIC is base-10,000 digits, the power of the first, a sign and the number of decimal places.
fn numeric(mut bytes: &[u8]) -> Option<CompactString> {
    bytes.try_get_u16().ok()?;
    let weight = isize::from(bytes.try_get_i16().ok()?);
    let (sign, scale) = (bytes.try_get_u16().ok()?, usize::from(bytes.try_get_u16().ok()?));
    let mut text = CompactString::from(match sign {
        0 => "",
        0x4000 => "-",
        0xd000 => return Some("Infinity".into()),
        0xf000 => return Some("-Infinity".into()),
        _ => return Some("NaN".into()),
    });
    let groups: &[[u8; 2]] = bytes.as_chunks().0;
    let group = |power: isize| {
        usize::try_from(weight - power)
            .ok()
            .and_then(|index| groups.get(index))
            .map_or(0, |group| u16::from_be_bytes(*group))
    };
    let mut buffer = itoa::Buffer::new();
    text.push_str(buffer.format(group(weight.max(0))));
    for power in (0..weight).rev() {
        text.push_str(&buffer.format(u32::from(group(power)) + 10_000)[1..]);
    }
    if scale > 0 {
        text.push('.');
    }
    for start in (0..scale).step_by(4) {
        text.push_str(&buffer.format(u32::from(group(-1 - start as isize / 4)) + 10_000)[1..=(scale - start).min(4)]);
    }
    Some(text)
}
