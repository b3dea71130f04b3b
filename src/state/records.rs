//! The journal's records as bytes. Numbers are little-endian, and times are Unix milliseconds.
//!
//! A confirmation is the id's hash (8 bytes), the data's digest (8), the time (8), the version (4) and 1 if it is a
//! marker (1). A stage record is a tag (1) and the id's hash (8), then for any but a drop the SHA-1 (20), stamp (8) and
//! clock skew (8) of its fence, then for a put the edge (8), then for a row its length (4) and data.

use std::num::NonZeroU64;

use bytes::{Buf, BufMut, Bytes};
use jiff::Timestamp;

use crate::cache::Expiry;
use crate::scheduler::{Confirmation, Next, StageRecord, Staged};
use crate::time::{self, Millis};

pub trait Record: Sized {
    const KIND: &str;

    fn put(&self, out: &mut Vec<u8>);
    fn get(bytes: &mut &[u8]) -> Option<Self>;
}

fn put_time(out: &mut Vec<u8>, at: Millis) {
    out.put_i64_le(time::wall(at).as_millisecond());
}

fn get_time(bytes: &mut &[u8]) -> Option<Millis> {
    Some(time::steady(Timestamp::from_millisecond(bytes.try_get_i64_le().ok()?).ok()?))
}

impl Record for Confirmation {
    const KIND: &str = "confirmed";

    fn put(&self, out: &mut Vec<u8>) {
        out.put_u64_le(self.key);
        out.put_u64_le(self.digest.get());
        put_time(out, self.read_at);
        out.put_u32_le(self.version);
        out.put_u8(self.is_marker.into());
    }

    fn get(bytes: &mut &[u8]) -> Option<Self> {
        Some(Self {
            key: bytes.try_get_u64_le().ok()?,
            digest: NonZeroU64::new(bytes.try_get_u64_le().ok()?)?,
            read_at: get_time(bytes)?,
            version: bytes.try_get_u32_le().ok()?,
            is_marker: bytes.try_get_u8().ok()? == 1,
        })
    }
}

const DROP: u8 = 0;
const CARRY: u8 = 1;
const PUT_SAME: u8 = 2;
const PUT_MISSING: u8 = 3;
const PUT_ROW: u8 = 4;

impl Record for StageRecord {
    const KIND: &str = "staged";

    fn put(&self, out: &mut Vec<u8>) {
        let mut start = |tag, key: &u64, fence: Option<(&[u8; 20], &Expiry)>| {
            out.put_u8(tag);
            out.put_u64_le(*key);
            if let Some((sha, expiry)) = fence {
                out.put_slice(sha);
                out.put_i64_le(expiry.stamp);
                out.put_i64_le(expiry.skew - time::step());
            }
        };
        match self {
            Self::Drop { key } => start(DROP, key, None),
            Self::Carry { key, sha, expiry } => start(CARRY, key, Some((sha, expiry))),
            Self::Put { key, staged: Staged { edge, sha, expiry, next } } => {
                let tag = match next {
                    Next::Same => PUT_SAME,
                    Next::Missing => PUT_MISSING,
                    Next::Row(_) => PUT_ROW,
                };
                start(tag, key, Some((sha, expiry)));
                put_time(out, *edge);
                if let Next::Row(data) = next {
                    out.put_u32_le(data.len() as u32);
                    out.put_slice(data);
                }
            }
        }
    }

    fn get(bytes: &mut &[u8]) -> Option<Self> {
        let (tag, key) = (bytes.try_get_u8().ok()?, bytes.try_get_u64_le().ok()?);
        if tag == DROP {
            return Some(Self::Drop { key });
        }
        let sha = bytes.split_off(..20)?.try_into().ok()?;
        let expiry = Expiry { stamp: bytes.try_get_i64_le().ok()?, skew: bytes.try_get_i64_le().ok()? + time::step() };
        if tag == CARRY {
            return Some(Self::Carry { key, sha, expiry });
        }
        let edge = get_time(bytes)?;
        let next = match tag {
            PUT_SAME => Next::Same,
            PUT_MISSING => Next::Missing,
            _ => {
                let length = bytes.try_get_u32_le().ok()? as usize;
                Next::Row(Bytes::copy_from_slice(bytes.split_off(..length)?))
            }
        };
        Some(Self::Put { key, staged: Staged { edge, sha, expiry, next } })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Released state must stay readable, so the bytes are fixed here.
    #[test]
    fn the_stored_form_does_not_drift() {
        fn check<T: Record + PartialEq + std::fmt::Debug>(record: T, stored: &str) {
            let mut bytes = Vec::new();
            record.put(&mut bytes);
            assert_eq!(hex::encode(&bytes), stored.replace(' ', ""));
            assert_eq!(T::get(&mut &bytes[..]), Some(record));
            assert_eq!(T::get(&mut &bytes[..bytes.len() - 1]), None);
        }
        let confirmation = Confirmation { key: 1, digest: NonZeroU64::MAX, read_at: 3, version: 4, is_marker: true };
        check(confirmation, "0100000000000000 ffffffffffffffff 0300000000000000 04000000 01");
        let (sha, expiry) = ([0xab; 20], Expiry { stamp: -1, skew: 2 });
        let fence = format!("{} ffffffffffffffff 0200000000000000", "ab".repeat(20));
        check(StageRecord::Drop { key: 1 }, "00 0100000000000000");
        check(StageRecord::Carry { key: 1, sha, expiry }, &format!("01 0100000000000000 {fence}"));
        for (next, tag, tail) in
            [(Next::Same, "02", ""), (Next::Missing, "03", ""), (Next::Row("x".into()), "04", "01000000 78")]
        {
            let record = StageRecord::Put { key: 1, staged: Staged { edge: 5, sha, expiry, next } };
            check(record, &format!("{tag} 0100000000000000 {fence} 0500000000000000 {tail}"));
        }
    }
}
