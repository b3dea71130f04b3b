//! A list of ids in one allocation, each with the line that it came from.

use hashbrown::HashTable;
use hashbrown::hash_table::Entry;
use xxhash_rust::xxh3::xxh3_64;

use super::{Fault, MAX_FILE_BYTES};
use crate::key::index_order;

pub const MAX_IDS: usize = 10_000_000;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct IdList {
    /// Each id followed by a line feed, which no id contains.
    text: String,
    ends: Vec<u32>,
    lines: Vec<u32>,
}

impl IdList {
    /// The list of a cache whose key has no placeholder.
    pub fn single() -> Self {
        let mut list = Self::default();
        list.append("", 0);
        list
    }

    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    pub fn get(&self, index: usize) -> &str {
        let start = index.checked_sub(1).map_or(0, |before| self.ends[before] as usize + 1);
        &self.text[start..self.ends[index] as usize]
    }

    pub fn line(&self, index: usize) -> u32 {
        self.lines[index]
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &str> {
        (0..self.len()).map(|index| self.get(index))
    }

    /// About `count` ids, evenly spread over the list.
    pub fn sample(&self, count: usize) -> impl Iterator<Item = &str> {
        // One from each stretch, at a scattered offset, so that a pattern in the list cannot bias the sample.
        let count = count.min(self.len());
        (0..count).map(move |step| {
            let (start, end) = (step * self.len() / count, (step + 1) * self.len() / count);
            self.get(start + xxh3_64(&step.to_le_bytes()) as usize % (end - start))
        })
    }

    pub fn digest(&self) -> u64 {
        xxh3_64(self.text.as_bytes())
    }

    /// Hottest first, roughly: the list is cut into bands that grow up to `widest`, and each band is put in index
    /// order, because a database reads neighbouring ids much faster.
    pub fn in_warming_order(&self, first: usize, widest: usize) -> Self {
        // Most ids are small integers, and sorting those as numbers avoids a cache miss for each comparison. So does
        // carrying each id's place and line along.
        let entry = |(index, id): (usize, &str)| {
            (id.parse().unwrap_or(u64::MAX), self.ends[index], id.len() as u32, self.lines[index])
        };
        let mut order: Vec<(u64, u32, u32, u32)> = self.iter().enumerate().map(entry).collect();
        let id = |&(_, end, length, _): &(u64, u32, u32, u32)| &self.text[(end - length) as usize..end as usize];
        let mut start = 0;
        while start < order.len() {
            let end = order.len().min(start + (start * 31).min(widest).max(first));
            order[start..end].sort_unstable_by(|a, b| a.0.cmp(&b.0).then_with(|| index_order(id(a), id(b))));
            start = end;
        }
        let (text, ends, lines) =
            (String::with_capacity(self.text.len()), Vec::with_capacity(self.len()), Vec::with_capacity(self.len()));
        let mut ordered = Self { text, ends, lines };
        order.iter().for_each(|entry| ordered.append(id(entry), entry.3));
        ordered
    }

    /// The stored form: the ids, one a line, and their line numbers as little-endian words.
    pub fn to_stored(&self) -> (&str, Vec<u8>) {
        (&self.text, self.lines.iter().flat_map(|line| line.to_le_bytes()).collect())
    }

    pub fn from_stored(text: String, lines: &[u8]) -> Self {
        let ends: Vec<u32> = memchr::memchr_iter(b'\n', text.as_bytes()).map(|end| end as u32).collect();
        let mut lines: Vec<u32> = lines.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect();
        lines.resize(ends.len(), 0);
        Self { text, ends, lines }
    }

    fn append(&mut self, id: &str, line: u32) {
        self.text.push_str(id);
        self.ends.push(self.text.len() as u32);
        self.text.push('\n');
        self.lines.push(line);
    }
}

/// Builds a list within the limits. A repeated id keeps its first place.
#[derive(Default)]
pub struct ListBuilder {
    list: IdList,
    /// Each id's short hash and index, so that growing the table reads no text.
    seen: HashTable<(u32, u32)>,
}

impl ListBuilder {
    /// Adds a valid id, and says whether it was new.
    pub fn push(&mut self, id: &str, line: u32) -> Result<bool, Fault> {
        let short = xxh3_64(id.as_bytes()) as u32;
        let widen = |short: u32| u64::from(short) * 0x1_0000_0001;
        let same = |&(other, index): &(u32, u32)| other == short && self.list.get(index as usize) == id;
        let Entry::Vacant(vacant) = self.seen.entry(widen(short), same, |seen| widen(seen.0)) else { return Ok(false) };
        if self.list.len() == MAX_IDS || self.list.text.len() as u64 > MAX_FILE_BYTES {
            return Err(Fault::new(
                line,
                "the list is longer than the limit of 10 million ids or 1 GiB",
                "Keep only the hot ids",
            ));
        }
        vacant.insert((short, self.list.len() as u32));
        self.list.append(id, line);
        Ok(true)
    }

    pub fn finish(self) -> IdList {
        self.list
    }
}
