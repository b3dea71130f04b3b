//! A Redis collection as one string of `length:bytes` elements, which the Lua scripts read and write too.
//! A hash alternates fields and values, and a sorted set members and scores.

use std::borrow::Cow;

use crate::cache::Kind;

pub fn push(packed: &mut Vec<u8>, element: &[u8]) {
    packed.extend_from_slice(itoa::Buffer::new().format(element.len()).as_bytes());
    packed.push(b':');
    packed.extend_from_slice(element);
}

pub fn pack<'a>(elements: impl IntoIterator<Item = &'a [u8]>) -> Vec<u8> {
    let mut packed = Vec::new();
    elements.into_iter().for_each(|element| push(&mut packed, element));
    packed
}

pub fn unpack(mut packed: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let colon = packed.iter().position(|&byte| byte == b':')?;
        let length = packed[..colon].iter().fold(0, |length, digit| length * 10 + usize::from(digit & 15));
        let element;
        (element, packed) = packed[colon + 1..].split_at_checked(length)?;
        Some(element)
    })
}

pub fn pairs(packed: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    let mut elements = unpack(packed);
    std::iter::from_fn(move || Some((elements.next()?, elements.next()?)))
}

/// Puts unordered collections in one order, and scores in one spelling.
#[inline]
pub fn canonical(kind: Kind, packed: Cow<'_, [u8]>) -> Cow<'_, [u8]> {
    match kind {
        Kind::String | Kind::List => packed,
        Kind::Set => sorted_members(&packed).into(),
        Kind::Hash | Kind::Zset => sorted_pairs(&packed, kind == Kind::Zset).into(),
    }
}

fn sorted_members(packed: &[u8]) -> Vec<u8> {
    let (mut members, mut sorted): (Vec<&[u8]>, _) = (unpack(packed).collect(), Vec::with_capacity(packed.len()));
    members.sort_unstable();
    members.dedup();
    members.into_iter().for_each(|member| push(&mut sorted, member));
    sorted
}

fn sorted_pairs(packed: &[u8], has_scores: bool) -> Vec<u8> {
    let (mut pairs, mut sorted): (Vec<_>, _) = (pairs(packed).collect(), Vec::with_capacity(packed.len()));
    pairs.sort_unstable();
    for (name, value) in pairs {
        let score = has_scores.then(|| str::from_utf8(value).ok()?.parse::<f64>().ok()).flatten();
        // Adding zero turns -0 into 0, as some Redis encodings do.
        let score = score.map(|score| compact_str::format_compact!("{}", score + 0.0));
        push(&mut sorted, name);
        push(&mut sorted, score.as_ref().map_or(value, |text| text.as_bytes()));
    }
    sorted
}
