//! Which of a batch's ids each returned row belongs to.
//!
//! The database decides what matches: under a case-insensitive or padding collation `FOO` comes back as `foo`. So a
//! text id counts as missing only after a query in which it cannot have been mistaken for another.

use hashbrown::HashMap;
use unicode_normalization::UnicodeNormalization;
use unicode_normalization::char::is_combining_mark;

use crate::key::{IdKind, SEPARATOR, parts};

#[derive(Debug, PartialEq, Eq)]
pub enum Matched {
    /// For each row, the index of its id.
    Owners(Vec<usize>),
    /// Smaller batches will tell.
    Ambiguous,
    /// This row answers none of the ids, so the query does not select by the key's columns.
    Stray(usize),
}

/// `several_rows` says that a key can have more than one.
pub fn match_rows(ids: &[&str], rows: &[&str], kinds: &[IdKind], several_rows: bool) -> Matched {
    let is_exact = kinds.iter().all(|kind| *kind == IdKind::Integer);
    // Rows mostly come in the order of the ids.
    if is_exact && ids == rows {
        return Matched::Owners((0..ids.len()).collect());
    }
    let exact: HashMap<&str, usize> = ids.iter().copied().zip(0..).collect();
    // None where two ids fold alike.
    let by_fold = std::cell::LazyCell::new(|| {
        let mut by_fold = HashMap::new();
        for (index, id) in ids.iter().enumerate() {
            by_fold.entry(fold(id)).and_modify(|owner| *owner = None).or_insert(Some(index));
        }
        by_fold
    });
    // Two spellings of one id would each get only the rows that are spelt their way.
    if several_rows && !is_exact && !rows.is_empty() && by_fold.len() < ids.len() {
        return Matched::Ambiguous;
    }
    let mut owners = Vec::with_capacity(rows.len());
    for (position, row) in rows.iter().enumerate() {
        owners.push(match exact.get(row) {
            Some(&owner) => owner,
            None if is_exact => return Matched::Stray(position),
            None => match (by_fold.get(&fold(row)), ids) {
                (Some(Some(owner)), _) => *owner,
                // No collation makes other text equal to a number. That is MySQL reading `12abc` as 12.
                (_, [id])
                    if parts(id)
                        .zip(parts(row))
                        .any(|(asked, found)| asked != found && found.parse::<f64>().is_ok()) =>
                {
                    return Matched::Stray(position);
                }
                (_, [_]) => 0,
                _ => return Matched::Ambiguous,
            },
        });
    }
    Matched::Owners(owners)
}

/// Without what collations commonly ignore: case, accents, width and trailing spaces.
pub fn fold(id: &str) -> String {
    let part = |part: &str| {
        part.trim_end_matches(' ')
            .nfkd()
            .filter(|&c| !is_combining_mark(c))
            .flat_map(char::to_lowercase)
            .collect::<String>()
    };
    parts(id).map(part).collect::<Vec<_>>().join(SEPARATOR.encode_utf8(&mut [0; 4]))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matched(ids: &[&str], rows: &[&str], kind: IdKind, several_rows: bool) -> Matched {
        match_rows(ids, rows, &[kind], several_rows)
    }

    #[test]
    fn rows_find_their_ids() {
        assert_eq!(matched(&["1", "2", "3"], &["3", "1"], IdKind::Integer, false), Matched::Owners(vec![2, 0]));
        assert_eq!(matched(&["bar", "CAFÉ"], &["cafe  "], IdKind::Text, false), Matched::Owners(vec![1]));
        assert_eq!(matched(&["strasse"], &["straße"], IdKind::Text, false), Matched::Owners(vec![0]));
    }

    #[test]
    fn doubt_is_never_settled_by_a_guess() {
        assert_eq!(matched(&["FOO", "Foo"], &["foo"], IdKind::Text, false), Matched::Ambiguous);
        assert_eq!(matched(&["FOO", "foo"], &["foo", "FOO"], IdKind::Text, true), Matched::Ambiguous);
        assert_eq!(matched(&["1", "2"], &["1", "7"], IdKind::Integer, false), Matched::Stray(1));
        assert_eq!(matched(&["12abc"], &["12"], IdKind::Text, false), Matched::Stray(0));
    }
}
