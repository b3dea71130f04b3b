//! A cache's keys by id and by slot, with no allocation for each.

use std::ops::{Index, IndexMut};

use hashbrown::HashTable;
use xxhash_rust::xxh3::xxh3_64;

use super::entry::{Entry, Flag};
use crate::whitelist::IdList;

pub type Slot = u32;

#[derive(Default)]
pub struct Table {
    entries: Vec<Entry>,
    ids: String,
    /// Bytes of `ids` that belong to removed keys.
    garbage: usize,
    by_id: HashTable<Slot>,
    vacant: Vec<Slot>,
}

/// Also names a key in the stored journal.
pub fn hash(id: &str) -> u64 {
    xxh3_64(id.as_bytes())
}

fn id_in<'a>(ids: &'a str, entry: &Entry) -> &'a str {
    &ids[entry.id_start as usize..][..entry.id_length.into()]
}

impl Table {
    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    /// One past the highest slot.
    pub fn end(&self) -> Slot {
        self.entries.len() as Slot
    }

    pub fn iter(&self) -> impl Iterator<Item = (Slot, &Entry)> {
        (0..).zip(&self.entries).filter(|(_, entry)| !entry.is(Flag::Vacant))
    }

    pub fn id(&self, slot: Slot) -> &str {
        id_in(&self.ids, &self[slot])
    }

    pub fn find(&self, id: &str) -> Option<Slot> {
        self.by_id.find(hash(id), |&slot| self.id(slot) == id).copied()
    }

    /// A list that is walked again meets its keys in the order of their slots, so the slot after the last is tried
    /// before the hash table.
    pub fn find_after(&self, last: Slot, id: &str) -> Option<Slot> {
        let next = last.wrapping_add(1);
        if next < self.end() && self.id(next) == id && !self[next].is(Flag::Vacant) {
            Some(next)
        } else {
            self.find(id)
        }
    }

    pub fn find_hash(&self, last: Slot, wanted: u64) -> Option<Slot> {
        let matches = |&slot: &Slot| hash(self.id(slot)) == wanted && !self[slot].is(Flag::Vacant);
        Some(last.wrapping_add(1))
            .filter(|&next| next < self.end())
            .filter(matches)
            .or_else(|| self.by_id.find(wanted, matches).copied())
    }

    /// Fills an empty table. With nothing to look up, the insertions' cache misses overlap.
    pub fn start_with(&mut self, list: &IdList) {
        assert!(self.entries.is_empty());
        self.reserve(list.len());
        std::thread::scope(|scope| {
            // Most of this time goes to first touching the memory, so two threads share it.
            scope.spawn(|| self.entries.extend((0..list.len()).map(|index| Entry::with_id(list.span(index)))));
            self.ids = list.text().into();
            let hashes: Vec<u64> = list.iter().map(hash).collect();
            for (slot, &own) in (0..).zip(&hashes) {
                self.by_id.insert_unique(own, slot, |&slot| hashes[slot as usize]);
            }
        });
    }

    /// Makes room for `total` keys without doubling.
    pub fn reserve(&mut self, total: usize) {
        self.entries.reserve_exact(total.saturating_sub(self.entries.len()));
        self.by_id
            .reserve(total.saturating_sub(self.len()), |&slot| hash(id_in(&self.ids, &self.entries[slot as usize])));
    }

    pub fn find_or_add(&mut self, last: Slot, id: &str) -> Slot {
        if let Some(slot) = self.find_after(last, id) {
            return slot;
        }
        let slot = self.vacant.pop().unwrap_or_else(|| {
            if self.entries.len() == self.entries.capacity() {
                self.entries.reserve_exact(self.entries.len() / 8 + 64);
            }
            self.entries.push(Entry::default());
            self.end() - 1
        });
        let entry = &mut self.entries[slot as usize];
        let epoch = entry.epoch;
        *entry = Entry::with_id(self.ids.len()..self.ids.len() + id.len());
        entry.epoch = epoch;
        self.ids.push_str(id);
        self.by_id.insert_unique(hash(id), slot, |&slot| hash(id_in(&self.ids, &self.entries[slot as usize])));
        slot
    }

    pub fn remove(&mut self, slot: Slot) {
        if let Ok(found) = self.by_id.find_entry(hash(self.id(slot)), |&other| other == slot) {
            found.remove();
        }
        let old = std::mem::take(&mut self[slot]);
        self[slot].set(Flag::Vacant, true);
        self[slot].epoch = old.epoch.wrapping_add(1);
        self.vacant.push(slot);
        self.garbage += usize::from(old.id_length);
        if self.garbage > self.ids.len() / 2 + self.entries.len() {
            let old = std::mem::take(&mut self.ids);
            for entry in &mut self.entries {
                let id = id_in(&old, entry);
                entry.id_start = self.ids.len() as u32;
                self.ids.push_str(id);
            }
            self.garbage = 0;
        }
    }
}

impl Index<Slot> for Table {
    type Output = Entry;

    fn index(&self, slot: Slot) -> &Entry {
        &self.entries[slot as usize]
    }
}

impl IndexMut<Slot> for Table {
    fn index_mut(&mut self, slot: Slot) -> &mut Entry {
        &mut self.entries[slot as usize]
    }
}
