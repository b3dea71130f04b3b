//! Groups keys by the template that would make them.

use std::collections::BTreeMap;

const DELIMITERS: [char; 7] = [':', '/', '|', '#', '{', '}', '='];
/// More different words than this in one place are ids, and not names.
const MOST_NAMES: usize = 16;
/// A key's further parts are one.
const MOST_PARTS: usize = 12;

/// Each template with the indexes of its keys, the largest group first.
pub fn group(keys: &[&str]) -> Vec<(String, Vec<usize>)> {
    let mut groups = Vec::new();
    split(String::new(), (0, 0), keys.iter().copied().enumerate().collect(), &mut groups);
    groups.sort_by_key(|(_, members)| std::cmp::Reverse(members.len()));
    groups
}

/// Takes the next part off each of the keys that start as `template` does, which has so many parts and placeholders.
fn split(
    template: String,
    (parts, ids): (usize, usize),
    rests: Vec<(usize, &str)>,
    groups: &mut Vec<(String, Vec<usize>)>,
) {
    let mut by_part = BTreeMap::<(&str, bool, &str), Vec<(usize, &str)>>::new();
    for (index, rest) in rests {
        let end = rest.find(DELIMITERS).filter(|_| parts < MOST_PARTS).unwrap_or(rest.len());
        let (delimiter, after) = rest[end..].split_at(rest[end..].len().min(1));
        let (name, has_id) = name_of(&rest[..end]);
        by_part.entry((name, has_id, delimiter)).or_default().push((index, after));
    }
    // Names are shared by many keys each, while text ids are not.
    let is_rare = |members: &Vec<_>| members.len() < if parts == 0 { 2 } else { MOST_NAMES };
    if by_part.values().filter(|members| is_rare(members)).count() > MOST_NAMES {
        for ((.., delimiter), members) in by_part.extract_if(.., |_, members| is_rare(members)).collect::<Vec<_>>() {
            by_part.entry(("", true, delimiter)).or_default().extend(members);
        }
    }
    for ((name, has_id, delimiter), members) in by_part {
        let placeholder = match (has_id, ids) {
            (false, _) => String::new(),
            (true, 0) => "{id}".into(),
            (true, _) => format!("{{id{}}}", ids + 1),
        };
        let template = format!("{template}{}{placeholder}{}", literal(name), literal(delimiter));
        if delimiter.is_empty() {
            groups.push((template, members.into_iter().map(|(index, _)| index).collect()));
        } else {
            split(template, (parts + 1, ids + usize::from(has_id)), members, groups);
        }
    }
}

fn literal(text: &str) -> String {
    text.replace('{', "{{").replace('}', "}}")
}

/// The fixed start of a part, and whether an id follows it: `42`, a UUID, `user_42`.
fn name_of(part: &str) -> (&str, bool) {
    let is_id = |text: &str| {
        let is_hex = text.len() >= 16 && text.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-');
        is_hex || (!text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit()))
    };
    let starts = [0].into_iter().chain(part.match_indices(['_', '-', '.']).map(|(at, _)| at + 1).take(MOST_PARTS));
    starts.into_iter().find(|&start| is_id(&part[start..])).map_or((part, false), |start| (&part[..start], true))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_become_placeholders_and_names_stay() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut keys = vec!["home:top10".to_owned()];
        for id in 0..100 {
            let word: String = std::iter::repeat_with(|| rng.lowercase()).take(9).collect();
            keys.extend([
                format!("products::{id}"),
                format!("user_{id}:profile"),
                format!("cart:{{{id}}}:{id}"),
                format!("page:{word}"),
                format!("session:{:032x}", rng.u128(..)),
            ]);
        }
        let groups = group(&keys.iter().map(String::as_str).collect::<Vec<_>>());
        let found: Vec<(&str, usize)> =
            groups.iter().map(|(template, members)| (template.as_str(), members.len())).collect();
        let large = ["cart:{{{id}}}:{id2}", "page:{id}", "products::{id}", "session:{id}", "user_{id}:profile"]
            .map(|template| (template, 100));
        assert_eq!(found, [&large[..], &[("home:top10", 1)]].concat());
    }
}
