//! A list of ids in one allocation, each with the line that it came from.

use std::ops::Range;

use xxhash_rust::xxh3::xxh3_64;

use super::{Fault, MAX_FILE_BYTES};
use crate::key::{self, KeySpace, index_order};
use crate::problem::quote;

const MAX_IDS: usize = 10_000_000;

/// A list that is being built may be longer, since its repeats are still in it.
const MAX_UNFINISHED_IDS: usize = MAX_IDS / 4 * 5;
/// An index into any list fits in the low bits of a number.
const INDEX_BITS: u32 = MAX_UNFINISHED_IDS.ilog2() + 1;

fn is_tied(a: &u64, b: &u64) -> bool {
    a >> INDEX_BITS == b >> INDEX_BITS
}

fn index_in(packed: u64) -> usize {
    packed as usize & ((1 << INDEX_BITS) - 1)
}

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
        &self.text[self.span(index)]
    }

    /// Where an id is in [`Self::text`].
    pub fn span(&self, index: usize) -> Range<usize> {
        index.checked_sub(1).map_or(0, |before| self.ends[before] as usize + 1)..self.ends[index] as usize
    }

    pub fn text(&self) -> &str {
        &self.text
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

    /// What is wrong with the first id that `space` does not allow. A key may have been edited since a list was stored.
    pub fn first_misfit(&self, space: &KeySpace) -> Option<String> {
        self.iter()
            .find_map(|id| space.check(id).err().map(|cause| format!("its id {} {cause}", quote(&key::show(id)))))
    }

    pub fn digest(&self) -> u64 {
        xxh3_64(self.text.as_bytes())
    }

    /// Hottest first, roughly: the list is cut into bands that grow up to `widest`, and each band is put in index
    /// order, because a database reads neighbouring ids much faster.
    pub fn in_warming_order(&self, first: usize, widest: usize) -> Self {
        // Most ids are integers. With its leading bits above its index, each sorts as a plain number.
        let mut order: Vec<u64> = self.iter().map(|id| id.parse().unwrap_or(0)).collect();
        let shift = INDEX_BITS.saturating_sub(order.iter().max().map_or(0, |largest| largest.leading_zeros()));
        (0..).zip(&mut order).for_each(|(index, number)| *number = *number >> shift << INDEX_BITS | index);
        let mut start = 0;
        while start < order.len() {
            let end = order.len().min(start + (start * 31).min(widest).max(first));
            order[start..end].sort_unstable();
            for tied in order[start..end].chunk_by_mut(is_tied).filter(|tied| tied.len() > 1) {
                let mut texts: Vec<(&str, u64)> =
                    tied.iter().map(|&packed| (self.get(index_in(packed)), packed)).collect();
                texts.sort_unstable_by(|a, b| index_order(a.0, b.0));
                tied.iter_mut().zip(texts).for_each(|(place, (_, packed))| *place = packed);
            }
            start = end;
        }
        let (text, ends, lines) =
            (String::with_capacity(self.text.len()), Vec::with_capacity(self.len()), Vec::with_capacity(self.len()));
        let mut ordered = Self { text, ends, lines };
        // The places are gathered first, so that their cache misses overlap.
        for part in order.chunks(256) {
            let found: Vec<(&str, u32)> =
                part.iter().map(|&packed| (self.get(index_in(packed)), self.line(index_in(packed)))).collect();
            found.into_iter().for_each(|(id, line)| ordered.append(id, line));
        }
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

    /// Sorting hashes finds them several times faster than a hash table would, which misses the cache for each id.
    fn without_repeats(self) -> Self {
        let mut hashes: Vec<u64> =
            (0..).zip(self.iter()).map(|(index, id)| xxh3_64(id.as_bytes()) << INDEX_BITS | index).collect();
        hashes.sort_unstable();
        let mut is_repeat = vec![false; self.len()];
        for alike in hashes.chunk_by(is_tied).filter(|alike| alike.len() > 1) {
            let mut distinct = Vec::new();
            for index in alike.iter().map(|&packed| index_in(packed)) {
                is_repeat[index] = distinct.contains(&self.get(index));
                distinct.extend((!is_repeat[index]).then(|| self.get(index)));
            }
        }
        if !is_repeat.contains(&true) {
            return self;
        }
        let mut list = Self::default();
        (0..self.len())
            .filter(|&index| !is_repeat[index])
            .for_each(|index| list.append(self.get(index), self.lines[index]));
        list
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
pub struct ListBuilder(IdList);

impl ListBuilder {
    /// Adds a valid id.
    pub fn push(&mut self, id: &str, line: u32) -> Result<(), Fault> {
        self.0.append(id, line);
        // Repeats do not count towards the limits, and are looked for only now and then.
        if self.0.len() > MAX_UNFINISHED_IDS || self.0.text.len() as u64 > MAX_FILE_BYTES / 4 * 5 {
            self.0 = std::mem::take(self).finish()?;
        }
        Ok(())
    }

    pub fn finish(self) -> Result<IdList, Fault> {
        let list = self.0.without_repeats();
        let allowed = list.ends.partition_point(|&end| u64::from(end) <= MAX_FILE_BYTES).min(MAX_IDS);
        match list.lines.get(allowed) {
            Some(&line) => Err(Fault::new(
                line,
                "the list is longer than the limit of 10 million ids or 1 GiB",
                "Keep only the hot ids",
            )),
            None => Ok(list),
        }
    }
}
