//! The answers that read-through gave lately, to give again only while Redis is down.

use bytes::Bytes;
use hashbrown::HashMap;

use crate::time::{Millis, SECOND};

const LIFE: Millis = 10 * SECOND;
const GENERATION_BYTES: usize = 8 << 20;
const ENTRY_BYTES: usize = 100;

/// Two generations: when the young one is full or old, the other is dropped whole.
#[derive(Default)]
pub struct Memory {
    young: HashMap<String, (Millis, Option<Bytes>)>,
    old: HashMap<String, (Millis, Option<Bytes>)>,
    young_bytes: usize,
    young_since: Millis,
}

impl Memory {
    /// None is "no such row".
    pub fn keep(&mut self, key: &str, answer: Option<Bytes>, now: Millis) {
        let size = |answer: &Option<Bytes>| ENTRY_BYTES + key.len() + answer.as_ref().map_or(0, Bytes::len);
        self.young_bytes -= self.young.remove(key).map_or(0, |(_, earlier)| size(&earlier));
        self.old.remove(key);
        if size(&answer) > GENERATION_BYTES / 8 {
            return;
        }
        if self.young_bytes + size(&answer) > GENERATION_BYTES || now - self.young_since > LIFE {
            (self.old, self.young_bytes, self.young_since) = (std::mem::take(&mut self.young), 0, now);
        }
        self.young_bytes += size(&answer);
        self.young.insert(key.to_owned(), (now, answer));
    }

    pub fn recall(&self, key: &str, now: Millis) -> Option<Option<Bytes>> {
        self.young
            .get(key)
            .or_else(|| self.old.get(key))
            .filter(|(at, _)| now - at <= LIFE)
            .map(|(_, answer)| answer.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_small_and_short_lived() {
        let (mut memory, value) = (Memory::default(), Some(Bytes::from(vec![0; 10_000])));
        (0..10_000).for_each(|number| memory.keep(&number.to_string(), value.clone(), 0));
        assert!((memory.young.len() + memory.old.len()) * 10_000 <= 2 * GENERATION_BYTES);
        assert_eq!(memory.recall("9999", LIFE), Some(value));
        assert_eq!(memory.recall("9999", LIFE + 1), None);
        memory.keep("9999", Some(vec![0; 2 << 20].into()), 1);
        assert_eq!(memory.recall("9999", 2), None, "an answer too large to keep must not leave an older one");
    }
}
