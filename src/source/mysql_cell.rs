//! MySQL's binary values to cells. sqlx's own types take TINYINT(1) for a boolean and zero dates for NULL.

use bytes::Buf;
use jiff::civil::DateTime;
use jiff::tz::Offset;
use sqlx::mysql::MySqlTypeInfo;
use sqlx::{MySql, Type, TypeInfo};

use super::cell::time_of_day;
use super::rows::MALFORMED;
use super::{Cell, ColumnKind};

pub enum Decoder {
    Signed,
    Unsigned,
    Bits,
    Float,
    Decimal,
    Text,
    Bytes,
    Json,
    Date,
    Time,
    Local,
    Instant,
}

impl Decoder {
    pub fn of(info: &MySqlTypeInfo) -> Self {
        match info.name() {
            "BIT" => Self::Bits,
            "FLOAT" | "DOUBLE" => Self::Float,
            "DECIMAL" => Self::Decimal,
            "JSON" => Self::Json,
            "DATE" => Self::Date,
            "TIME" => Self::Time,
            "DATETIME" => Self::Local,
            "TIMESTAMP" => Self::Instant,
            "YEAR" => Self::Unsigned,
            "SET" | "ENUM" => Self::Text,
            // The names hide the sign of a TINYINT(1), and call text with a _bin collation binary.
            _ if <u64 as Type<MySql>>::compatible(info) => Self::Unsigned,
            _ if <i64 as Type<MySql>>::compatible(info) => Self::Signed,
            _ if <str as Type<MySql>>::compatible(info) => Self::Text,
            _ => Self::Bytes,
        }
    }

    pub fn kind(&self) -> ColumnKind {
        match self {
            Self::Signed | Self::Unsigned => ColumnKind::Integer,
            Self::Decimal => ColumnKind::Decimal,
            Self::Text => ColumnKind::Text,
            Self::Bytes => ColumnKind::Bytes,
            Self::Json => ColumnKind::Json,
            Self::Local => ColumnKind::Local,
            _ => ColumnKind::Other,
        }
    }

    /// `offset` is the session's, in which TIMESTAMP columns arrive.
    pub fn decode<'a>(&self, bytes: &'a [u8], offset: Offset) -> Cell<'a> {
        self.try_decode(bytes, offset).unwrap_or(MALFORMED)
    }

    fn try_decode<'a>(&self, mut bytes: &'a [u8], offset: Offset) -> Option<Cell<'a>> {
        let width = bytes.len().min(8);
        Some(match self {
            Self::Signed => Cell::Int(bytes.get_int_le(width)),
            Self::Unsigned => Cell::UInt(bytes.get_uint_le(width)),
            Self::Bits => Cell::UInt(bytes.get_uint(width)),
            Self::Float if width == 4 => Cell::F32(bytes.get_f32_le()),
            Self::Float => Cell::F64(bytes.try_get_f64_le().ok()?),
            Self::Decimal => {
                // ZEROFILL pads with zeros, which JSON forbids.
                let digits = str::from_utf8(bytes).ok()?;
                let padding =
                    digits.as_bytes().windows(2).take_while(|pair| pair[0] == b'0' && pair[1] != b'.').count();
                Cell::Decimal(digits[padding..].into())
            }
            Self::Text => Cell::text(bytes),
            Self::Bytes => Cell::Bytes(bytes),
            Self::Json => Cell::Json(str::from_utf8(bytes).ok()?),
            Self::Time => {
                let fields = padded::<12>(bytes)?;
                let days = u64::from((&fields[1..5]).get_u32_le());
                let seconds =
                    ((days * 24 + u64::from(fields[5])) * 60 + u64::from(fields[6])) * 60 + u64::from(fields[7]);
                let time = time_of_day(seconds * 1_000_000 + u64::from((&fields[8..]).get_u32_le()));
                Cell::Text(if fields[0] == 1 { format!("-{time}") } else { time }.into())
            }
            Self::Date | Self::Local | Self::Instant => {
                let fields = padded::<11>(bytes)?;
                let (year, micros) = ((&fields[..2]).get_i16_le(), (&fields[7..]).get_i32_le());
                let [month, day, hour, minute, second] = std::array::from_fn(|index| fields[index + 2] as i8);
                let date = || format!("{year:04}-{month:02}-{day:02}");
                match (self, DateTime::new(year, month, day, hour, minute, second, micros.checked_mul(1000)?)) {
                    (Self::Date, _) => Cell::Text(date().into()),
                    // A zero date is no instant, and is not NULL either.
                    (_, Err(_)) => Cell::Text(format!("{} {hour:02}:{minute:02}:{second:02}", date()).into()),
                    (Self::Local, Ok(local)) => Cell::Local(local),
                    (_, Ok(local)) => Cell::Instant(offset.to_timestamp(local).ok()?),
                }
            }
        })
    }
}

/// A date or time is a length byte and then its fields, with trailing zeros left out.
fn padded<const N: usize>(bytes: &[u8]) -> Option<[u8; N]> {
    let (mut fields, sent) = ([0; N], bytes.get(1..)?);
    fields.get_mut(..sent.len())?.copy_from_slice(sent);
    Some(fields)
}
