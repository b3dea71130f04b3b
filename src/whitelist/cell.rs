//! The cells of one row to an id. What a spreadsheet only dressed up is read; what it damaged is refused.

use std::borrow::Cow;

use unicode_normalization::UnicodeNormalization;

use super::Fault;
use crate::key::{Id, IdKind, KeySpace, MAX_ID_BYTES, SEPARATOR, show};
use crate::problem::quote;

pub const AS_TEXT: &str = "Format the column as text, and export the ids again from where they came";
/// A double holds any integer of this many digits.
pub const EXACT_DIGITS: usize = 15;

pub struct Damage {
    pub cause: String,
    pub remedy: &'static str,
}

impl Damage {
    /// `cell` is a spreadsheet's name for the place, or empty.
    pub fn at(self, line: u32, cell: &str) -> Fault {
        Fault::new(line, if cell.is_empty() { self.cause } else { format!("cell {cell}: {}", self.cause) }, self.remedy)
    }
}

/// Without the spaces and invisible characters that come with copying and typing.
pub fn trim(cell: &str) -> &str {
    cell.trim_matches(|c: char| {
        c.is_whitespace()
            || matches!(c, '\u{feff}' | '\u{200b}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2060}' | '\u{1a}')
    })
}

/// Whether text that fits the key template is surely a key. Under `p{id}`, `pear` may well be an id.
pub fn keys_stand_out(space: &KeySpace) -> bool {
    let punctuated = space.template.render("0").chars().any(|c| !c.is_alphanumeric());
    punctuated || space.kinds.iter().all(|kind| matches!(kind, IdKind::Integer | IdKind::Uuid))
}

/// `cells` holds one value for each placeholder or, where `keys` allows it, one whole key.
pub fn id(cells: &[&str], space: &KeySpace, keys: bool) -> Result<Id, Damage> {
    if let [key] = cells
        && keys
        && let Some(id) = space.id_of(key)
        && !key.contains(char::REPLACEMENT_CHARACTER)
    {
        return Ok(id);
    }
    if cells.len() != space.kinds.len() {
        let cause = format!("{} is not a key like {}", quote(&cells.join(",")), space.template.text());
        return Err(Damage { cause, remedy: "Give one value for each placeholder, or the whole key" });
    }
    let mut id = Id::default();
    for (index, (cell, kind)) in cells.iter().zip(&space.kinds).enumerate() {
        id.extend((index > 0).then_some(SEPARATOR));
        id.push_str(&part(cell, *kind)?);
    }
    match space.check(&id) {
        Ok(()) => Ok(id),
        Err(cause) => {
            Err(Damage { cause: format!("the id {} {cause}", quote(&show(&id))), remedy: "Correct or remove it" })
        }
    }
}

fn part(cell: &str, kind: IdKind) -> Result<Cow<'_, str>, Damage> {
    let damage = |cause: &str, remedy| Err(Damage { cause: format!("the id {} {cause}", quote(cell)), remedy });
    if cell.len() > MAX_ID_BYTES || (kind == IdKind::Integer && kind.check(cell).is_ok()) {
        return Ok(cell.into());
    }
    if cell.contains([char::REPLACEMENT_CHARACTER, '\0']) {
        return damage("does not decode", "Set the rule's encoding, such as \"gbk\", or save the file as UTF-8");
    }
    if is_scientific(cell) {
        return damage("was turned into scientific notation by a spreadsheet, and its digits are lost", AS_TEXT);
    }
    // ="0042" is how exports keep a spreadsheet from touching an id.
    let cell = cell.strip_prefix("=\"").and_then(|rest| rest.strip_suffix('"')).unwrap_or(cell);
    if kind != IdKind::Integer {
        return Ok(cell.into());
    }
    let plain: String = cell.split(" #").next().unwrap_or(cell).trim().trim_start_matches('\'').nfkc().collect();
    match plain.split_once('.') {
        // Exactly three zeros could as well be thousands.
        Some((whole, zeros)) if zeros.bytes().all(|digit| digit == b'0') && (zeros.len() != 3 || whole.len() > 3) => {
            if whole.len() > EXACT_DIGITS {
                damage("has been through a float, which cannot hold that many digits", AS_TEXT)
            } else {
                Ok(whole.to_owned().into())
            }
        }
        _ if kind.check(&plain).is_ok() => Ok(plain.into()),
        _ => Ok(cell.into()),
    }
}

fn is_scientific(cell: &str) -> bool {
    let Some((mantissa, exponent)) = cell.split_once("E+").or_else(|| cell.split_once("e+")) else { return false };
    mantissa.replace(',', ".").parse::<f64>().is_ok() && exponent.parse::<u16>().is_ok()
}
