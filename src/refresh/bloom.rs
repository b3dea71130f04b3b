//! The ids that exist, near enough. It only lets read-through turn an id away; it never yields a marker.

use fastbloom::BloomFilter;
use jiff::Timestamp;
use xxhash_rust::xxh3::xxh3_64;

use super::matching::fold;
use super::{Keeper, Reader};
use crate::key::IdKind;
use crate::source::{Query, SourceError};

const FALSE_POSITIVES: f64 = 0.001;

#[derive(Default)]
pub struct Bloom {
    filter: Option<BloomFilter>,
    /// Rows read while a rebuild runs, which its query may have missed.
    meanwhile: Option<Vec<u64>>,
}

/// Folded, since the database may match another spelling of an id.
fn hash(id: &str) -> u64 {
    if IdKind::Integer.check(id).is_ok() { xxh3_64(id.as_bytes()) } else { xxh3_64(fold(id).as_bytes()) }
}

impl Bloom {
    pub(super) fn add<'a>(&mut self, ids: impl Iterator<Item = &'a str>) {
        if self.filter.is_none() && self.meanwhile.is_none() {
            return;
        }
        for hash in ids.map(hash) {
            self.filter.iter_mut().for_each(|filter| _ = filter.insert_hash(hash));
            self.meanwhile.iter_mut().for_each(|hashes| hashes.push(hash));
        }
    }
}

impl Keeper {
    /// True only if the filter has been built, and lacks the id.
    pub fn rules_out(&self, id: &str) -> bool {
        self.bloom.lock().filter.as_ref().is_some_and(|filter| !filter.contains_hash(hash(id)))
    }

    pub async fn rebuild_bloom(&self, query: &Query) -> Result<(), SourceError> {
        self.bloom.lock().meanwhile = Some(Vec::new());
        let mut hashes = Vec::new();
        let listed = Reader::new(&self.station)
            .list_ids(query, Timestamp::now(), &self.space, |id, _| {
                hashes.push(hash(id));
                Ok(())
            })
            .await;
        // An empty result is more likely a table being reloaded than a shop with no products.
        let listed =
            listed.and_then(|()| if hashes.is_empty() { Err(SourceError::invalid("it gave no ids")) } else { Ok(()) });
        let mut filter = BloomFilter::with_false_pos(FALSE_POSITIVES).expected_items(hashes.len() * 11 / 10 + 1000);
        hashes.into_iter().for_each(|hash| _ = filter.insert_hash(hash));
        let mut bloom = self.bloom.lock();
        bloom.meanwhile.take().into_iter().flatten().for_each(|hash| _ = filter.insert_hash(hash));
        listed.map(|()| bloom.filter = Some(filter))
    }
}
