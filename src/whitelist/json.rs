//! Lists saved as a JSON array: of ids, of arrays of an id's parts, or of objects.

use std::collections::BTreeMap;

use serde_json::value::RawValue;

use super::cell::{self, Damage};
use super::columns::{same_name, wanted};
use super::{Fault, IdList, ListBuilder, Reading};
use crate::key::KeySpace;
use crate::problem::quote;

pub fn parse(text: &str, reading: &Reading, space: &KeySpace) -> Result<IdList, Fault> {
    // Raw values keep every digit of a number.
    let items: Vec<&RawValue> = serde_json::from_str(text).map_err(|error| {
        Fault::new(
            error.line() as u32,
            format!("this is not a whole JSON array: {error}"),
            "Write the ids as [1001, 1002]",
        )
    })?;
    let (mut list, mut line, mut counted) = (ListBuilder::default(), 1, 0);
    let keys = cell::keys_stand_out(space);
    for item in items {
        let offset = item.get().as_ptr().addr() - text.as_ptr().addr();
        line += text[counted..offset].matches('\n').count() as u32;
        counted = offset;
        let id = cells(item, wanted(reading, space))
            .and_then(|cells| cell::id(&cells.iter().map(String::as_str).collect::<Vec<_>>(), space, keys));
        list.push(&id.map_err(|damage| damage.at(line, ""))?, line)?;
    }
    list.finish()
}

fn cells(item: &RawValue, names: &[String]) -> Result<Vec<String>, Damage> {
    match item.get().as_bytes()[0] {
        b'[' => {
            serde_json::from_str::<Vec<&RawValue>>(item.get()).unwrap_or_default().into_iter().map(scalar).collect()
        }
        b'{' => {
            let fields: BTreeMap<String, &RawValue> = serde_json::from_str(item.get()).unwrap_or_default();
            let field = |name: &String| match fields.iter().find(|(field, _)| same_name(field, name)) {
                Some((_, value)) => scalar(value),
                None => Err(Damage {
                    cause: format!("this object has no field {}", quote(name)),
                    remedy: "Set the rule's column to the field of the ids",
                }),
            };
            names.iter().map(field).collect()
        }
        _ => Ok(vec![scalar(item)?]),
    }
}

fn scalar(value: &RawValue) -> Result<String, Damage> {
    match value.get().as_bytes()[0] {
        b'-' | b'0'..=b'9' => Ok(value.get().to_owned()),
        _ => serde_json::from_str(value.get()).map_err(|_| Damage {
            cause: format!("{} is not an id", quote(value.get())),
            remedy: "Give a number or a string",
        }),
    }
}
