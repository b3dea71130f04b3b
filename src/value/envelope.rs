//! Logical expiry: `{"data":…,"expireTime":…}`.

use super::Node;
use super::foreign::Family;
use crate::problem::quote;
use crate::time::Millis;

pub struct Envelope {
    data: String,
    expire: String,
    opening: String,
    middle: String,
    /// How long the key outlives its logical expiry. None leaves it without a TTL.
    pub grace: Option<Millis>,
}

impl Envelope {
    pub fn new(data: &str, expire: &str, grace: Option<Millis>) -> Self {
        let name = serde_json::Value::from;
        Self {
            opening: format!("{{{}:", name(data)),
            middle: format!(",{}:", name(expire)),
            data: data.into(),
            expire: expire.into(),
            grace,
        }
    }

    pub fn seal(&self, data: &[u8], expires: Millis) -> Vec<u8> {
        [self.opening.as_bytes(), data, self.middle.as_bytes(), itoa::Buffer::new().format(expires).as_bytes(), b"}"]
            .concat()
    }

    /// The data and its expiry, or why this is no such envelope.
    pub fn open<'a>(&self, stored: &'a [u8]) -> Result<(&'a [u8], Millis), String> {
        if let Some(opened) = self.open_as_sealed(stored) {
            return Ok(opened);
        }
        let Some(fields) = str::from_utf8(stored).ok().and_then(Node::fields) else {
            return Err(format!("it is {}, not a logical-expiry envelope", Family::of(stored)));
        };
        if let Some((name, _)) = fields.iter().find(|(name, _)| *name != self.data && *name != self.expire) {
            return Err(format!("it has a field {} that the envelope does not", quote(name)));
        }
        let field = |wanted: &str| fields.iter().find(|(name, _)| name == wanted).map(|(_, text)| *text);
        let expires = field(&self.expire).and_then(|text| text.parse().ok());
        let expires = expires.ok_or_else(|| format!("its {} is not in epoch milliseconds", self.expire))?;
        Ok((field(&self.data).unwrap_or("null").as_bytes(), expires))
    }

    /// Most envelopes were sealed here, and need no parsing.
    fn open_as_sealed<'a>(&self, stored: &'a [u8]) -> Option<(&'a [u8], Millis)> {
        let inside = stored.strip_prefix(self.opening.as_bytes())?.strip_suffix(b"}")?;
        let (rest, digits) = inside.split_at(inside.iter().rposition(|byte| !byte.is_ascii_digit())? + 1);
        Some((rest.strip_suffix(self.middle.as_bytes())?, str::from_utf8(digits).ok()?.parse().ok()?))
    }
}
