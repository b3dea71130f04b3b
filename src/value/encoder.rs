//! A query's rows to a key's data. Each row becomes a fragment as it arrives, and a key's fragments are then joined.

use std::borrow::Cow;

use super::json::{self, ARRAY_LIST};
use super::{ColumnType, Format, MAX_VALUE_BYTES, Naming, Style, Timestamps, elements};
use crate::problem::quote;
use crate::source::{Cell, Column, ColumnKind, find_column};

pub(super) struct Field {
    pub column: usize,
    pub name: String,
    /// `"name":`
    label: Vec<u8>,
    as_type: Option<ColumnType>,
    pub is_binary: bool,
}

/// What one row turns into.
pub(super) enum Layout {
    Object(Vec<Field>),
    HashFields(Vec<Field>),
    /// One column, or the two of a hash entry or a scored member.
    Plain(Vec<Field>),
}

pub struct Encoder<'a> {
    pub(super) style: &'a Style,
    pub(super) layout: Layout,
    /// `{"@class":"…"` or `{`
    opening: Vec<u8>,
}

impl<'a> Encoder<'a> {
    /// The error names the setting at fault, the cause and the remedy.
    pub fn new(style: &'a Style, columns: &[Column]) -> Result<Self, (&'static str, String, &'static str)> {
        let find = |name: &str| find_column(columns, name);
        for (setting, name) in
            style.omit.iter().map(|name| ("omit", name)).chain(style.types.keys().map(|name| ("types", name)))
        {
            find(name).ok_or_else(|| {
                (setting, format!("the query has no column {}", quote(name)), "Correct or remove the name")
            })?;
        }
        let field = |column: usize| {
            let name = rename(&columns[column].name, style.naming);
            let as_type = style.types.iter().find(|(name, _)| find(name) == Some(column)).map(|(_, as_type)| *as_type);
            let label = format!("{}:", serde_json::Value::from(name.as_str())).into_bytes();
            Field {
                column,
                name,
                label,
                as_type,
                is_binary: matches!(columns[column].kind, ColumnKind::Bytes | ColumnKind::Untyped),
            }
        };
        let kept = || {
            (0..columns.len())
                .filter(|&column| !style.omit.iter().any(|name| find(name) == Some(column)))
                .map(field)
                .collect()
        };
        let plain =
            |names: &[&str]| names.iter().map(|name| find(name).map(field)).collect::<Option<_>>().map(Layout::Plain);
        let layout = match style.format {
            Format::Json | Format::JsonArray => Layout::Object(kept()),
            Format::Raw => plain(&["value"]).ok_or((
                "format",
                "the query has no column named value".into(),
                "Name it: SELECT id, body AS value",
            ))?,
            Format::Hash => plain(&["field", "value"]).unwrap_or_else(|| Layout::HashFields(kept())),
            Format::List | Format::Set => {
                plain(&["value"]).or_else(|| plain(&["member"])).unwrap_or_else(|| Layout::Object(kept()))
            }
            Format::Zset => (plain(&["member", "score"]).or_else(|| plain(&["value", "score"]))).ok_or((
                "format",
                "the query lacks the columns member and score".into(),
                "Name them: sku AS member, sales AS score",
            ))?,
        };

        let (Layout::Object(fields) | Layout::HashFields(fields) | Layout::Plain(fields)) = &layout;
        for (index, field) in fields.iter().enumerate() {
            let Column { name, kind, .. } = &columns[field.column];
            let refuse =
                |setting, cause: &str, remedy| Err((setting, format!("column {} {cause}", quote(name)), remedy));
            if fields[..index].iter().any(|other| other.name == field.name) {
                return refuse("query", "appears twice", "Rename one with AS");
            } else if *kind == ColumnKind::Unsupported {
                return refuse(
                    "query",
                    "has a type with no standard JSON form",
                    "Cast it in the query, as in price::text, or omit it",
                );
            } else if *kind == ColumnKind::Local
                && style.source_zone.is_none()
                && matches!(style.timestamps, Timestamps::EpochMillis)
            {
                return refuse("timestamps", "has no zone", "Set the source's timezone in keepwarm.toml");
            }
        }
        if style.spring.is_some() && !matches!(layout, Layout::Object(_)) {
            return Err((
                "class",
                "these values are not JSON objects, so they have no class".into(),
                "Remove preset and class",
            ));
        }
        let class = style
            .spring
            .as_ref()
            .map(|spring| format!("\"@class\":{}", serde_json::Value::from(spring.class.as_str())));
        Ok(Self { style, layout, opening: format!("{{{}", class.unwrap_or_default()).into_bytes() })
    }

    /// Appends a row's fragment, or says why the row cannot be written.
    pub fn row(&self, cells: &[Cell], out: &mut Vec<u8>) -> Result<(), String> {
        let blame = |field: &Field, cause| format!("column {} {cause}", field.name);
        let is_element = !matches!(self.style.format, Format::Json | Format::JsonArray | Format::Raw);
        let write_plain = |field: &Field, out: &mut Vec<u8>| {
            let write = |out: &mut Vec<u8>| self.style.write_plain(out, &cells[field.column], field.as_type).map(drop);
            as_element(is_element, out, write).map_err(|cause| blame(field, cause))
        };
        match &self.layout {
            Layout::Object(fields) => as_element(is_element, out, |out| {
                let start = out.len();
                out.extend_from_slice(&self.opening);
                for field in fields.iter().filter(|field| !(self.style.omit_nulls && cells[field.column] == Cell::Null))
                {
                    out.extend((out.len() > start + 1).then_some(b','));
                    out.extend_from_slice(&field.label);
                    self.style
                        .write_json(out, &cells[field.column], field.as_type, &field.name)
                        .map_err(|cause| blame(field, cause))?;
                }
                out.push(b'}');
                Ok(())
            }),
            // A hash has no null: the field is left out.
            Layout::HashFields(fields) => {
                fields.iter().filter(|field| cells[field.column] != Cell::Null).try_for_each(|field| {
                    elements::push(out, field.name.as_bytes());
                    write_plain(field, out)
                })
            }
            Layout::Plain(fields) => match &fields[..] {
                [member, score] if self.style.format == Format::Zset => {
                    let number = cells[score.column]
                        .number()
                        .filter(|number| !number.is_nan())
                        .ok_or_else(|| blame(score, "is not a number"))?;
                    write_plain(member, out)?;
                    elements::push(out, number.to_string().as_bytes());
                    Ok(())
                }
                _ => fields.iter().try_for_each(|field| write_plain(field, out)),
            },
        }
    }

    /// Joins the fragments of a key's rows, of which there is at least one.
    pub fn data<'f>(&self, fragments: &[&'f [u8]]) -> Result<Cow<'f, [u8]>, String> {
        let format = self.style.format;
        let is_one_row = matches!(format, Format::Json | Format::Raw) || matches!(self.layout, Layout::HashFields(_));
        let joined = match fragments {
            [_, _, ..] if is_one_row => {
                return Err(format!("the query gives {} rows for a key that holds one", fragments.len()));
            }
            _ if format == Format::JsonArray => {
                let mut out = Vec::new();
                let items = |out: &mut Vec<u8>| {
                    json::array(out, fragments, |out, fragment| {
                        out.extend_from_slice(fragment);
                        Ok(())
                    })
                };
                json::typed(&mut out, self.style.spring.as_ref().map(|_| ARRAY_LIST), items)?;
                out.into()
            }
            [fragment] => Cow::Borrowed(*fragment),
            _ => fragments.concat().into(),
        };
        let data = elements::canonical(format.kind(), joined);
        let repeats = || elements::pairs(&data).zip(elements::pairs(&data).skip(1)).any(|(a, b)| a.0 == b.0);
        match format {
            _ if data.len() > MAX_VALUE_BYTES => {
                Err(format!("the value has {} bytes, over the limit of 16 MiB", data.len()))
            }
            Format::Hash if data.is_empty() => Err("every column is NULL, and Redis has no empty hash".into()),
            Format::Hash | Format::Zset if repeats() => Err("two rows give the same field or member".into()),
            Format::Raw if self.style.envelope.is_some() && super::Node::parse(&data).is_none() => {
                Err("the value is not JSON, so it cannot go in the envelope".into())
            }
            _ => Ok(data),
        }
    }
}

/// Runs `write`, and if `is_element` gives what it wrote a collection element's length prefix.
fn as_element<E>(
    is_element: bool,
    out: &mut Vec<u8>,
    write: impl FnOnce(&mut Vec<u8>) -> Result<(), E>,
) -> Result<(), E> {
    let start = out.len();
    write(out)?;
    if is_element {
        let end = out.len();
        out.extend_from_slice(itoa::Buffer::new().format(end - start).as_bytes());
        out.push(b':');
        let prefix = out.len() - end;
        out[start..].rotate_right(prefix);
    }
    Ok(())
}

fn rename(column: &str, naming: Naming) -> String {
    if naming == Naming::AsIs {
        return column.to_owned();
    }
    // SHOUTED_NAMES are lowered first. A name with both cases is already as its author wants it.
    let column = if column.contains(char::is_lowercase) { column.to_owned() } else { column.to_lowercase() };
    let mut name = String::new();
    for word in column.split('_') {
        let mut letters = word.chars();
        match letters.next() {
            Some(first) if name.is_empty() && naming == Naming::Camel => name.extend(first.to_lowercase()),
            first => name.extend(first.into_iter().flat_map(char::to_uppercase)),
        }
        name.extend(letters);
    }
    name
}
