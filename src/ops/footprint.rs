//! How much of Redis's memory a key takes.

use crate::cache::Kind;
use crate::value::elements;

/// Redis's memory for a key's name and value, by jemalloc's size classes.
pub fn memory(key: &str, value: &[u8], kind: Kind) -> usize {
    let allocation =
        |bytes: usize| bytes.next_multiple_of((bytes.next_power_of_two() / 8).max(if bytes <= 64 { 8 } else { 16 }));
    let (elements, longest, bytes) = match kind {
        Kind::String => (0, 0, value.len()),
        _ => elements::unpack(value).fold((0, 0, 0), |(count, longest, bytes), element| {
            (count + 1, element.len().max(longest), bytes + element.len())
        }),
    };
    // Small collections are packed into one allocation, and the others take several for each element.
    let stored = match kind {
        Kind::String if bytes <= 44 => allocation(bytes + 4),
        Kind::String => allocation(bytes + 6),
        Kind::List => allocation(bytes + 3 * elements + 7) + 88,
        _ if elements <= 256 && longest <= 64 => allocation(bytes + 2 * elements + 7),
        _ => bytes + elements * if kind == Kind::Zset { 48 } else { 32 } + 200,
    };
    allocation(key.len() + 4) + stored
}
