//! Lists saved as text: one id a line, or CSV with any common separator.

use csv::{ReaderBuilder, StringRecord};

use super::cell::trim;
use super::columns::{HEAD_ROWS, Picker, Row, find_header, is_comment};
use super::{Fault, IdList, Reading};
use crate::key::{IdKind, KeySpace};

const SEPARATORS: [u8; 4] = *b",;\t|";

#[derive(Clone, Copy)]
enum Dialect {
    /// Quotes and commas are part of the id.
    Lines,
    Csv(u8),
}

pub fn parse(text: &str, extension: &str, reading: &Reading, space: &KeySpace) -> Result<IdList, Fault> {
    let unix;
    let text = if text.contains('\n') {
        text
    } else {
        unix = text.replace('\r', "\n");
        &unix
    };
    let dialect = dialect(text, extension, reading, space);
    let mut picker = Picker::new(&head(text, dialect), reading, space)?;
    each_row(text, dialect, |line, row| {
        picker.take(line, row.len(), |column| &row[column], |_| String::new()).map(|()| true)
    })?;
    picker.finish()
}

fn dialect(text: &str, extension: &str, reading: &Reading, space: &KeySpace) -> Dialect {
    let lines: Vec<&str> =
        text.lines().map(trim).filter(|line| !line.is_empty() && !is_comment(line, space)).take(HEAD_ROWS).collect();
    let has_header = |&separator: &u8| {
        find_header(&head(text, Dialect::Csv(separator)), reading, space)
            .is_some_and(|(header, _)| header.cells.len() > 1)
    };
    let free_text = matches!(space.kinds[..], [IdKind::Text | IdKind::UrlText]);
    // In free text a separator may be part of an id, so it counts only if every line has it.
    let separates = |&separator: &u8| {
        let count = lines.iter().filter(|line| line.as_bytes().contains(&separator)).count();
        let keys = lines.iter().all(|line| space.specific_key(line));
        !keys && if free_text { count == lines.len() && count > 1 } else { count * 2 > lines.len() }
    };
    let quoted = lines.iter().all(|line| line.starts_with('"') && line.ends_with('"'));
    match SEPARATORS.into_iter().find(has_header).or_else(|| SEPARATORS.into_iter().rev().find(separates)) {
        Some(separator) => Dialect::Csv(separator),
        None if extension == "tsv" => Dialect::Csv(b'\t'),
        None if memchr::memchr2(b',', b'"', text.as_bytes()).is_none() => Dialect::Lines,
        None if extension == "csv" || quoted || space.kinds == [IdKind::Integer] => Dialect::Csv(b','),
        None => Dialect::Lines,
    }
}

impl KeySpace {
    /// A whole key with several parts, whose own separator may look like a table's.
    fn specific_key(&self, line: &str) -> bool {
        self.kinds.len() > 1 && self.id_of(line).is_some()
    }
}

fn head(text: &str, dialect: Dialect) -> Vec<Row> {
    let mut rows = Vec::new();
    // A fault here is found again, and reported, when the whole text is read.
    let _ = each_row(text, dialect, |line, row| {
        rows.extend(Some(Row::new(line, row.iter())).filter(|row| !row.is_blank()));
        Ok(rows.len() < HEAD_ROWS)
    });
    rows
}

/// Calls `visit` with each row and its line, until it returns false.
fn each_row(
    text: &str,
    dialect: Dialect,
    visit: impl FnMut(u32, &StringRecord) -> Result<bool, Fault>,
) -> Result<(), Fault> {
    match dialect {
        Dialect::Lines => each_line(text, visit),
        Dialect::Csv(separator) => each_record(text, separator, visit),
    }
}

fn each_line(text: &str, mut visit: impl FnMut(u32, &StringRecord) -> Result<bool, Fault>) -> Result<(), Fault> {
    let (mut row, mut line, mut start) = (StringRecord::new(), 1, 0);
    for end in memchr::memchr2_iter(b'\r', b'\n', text.as_bytes()).chain([text.len()]) {
        row.clear();
        row.push_field(&text[start..end]);
        if start < end && !visit(line, &row)? {
            break;
        }
        (line, start) = (line + u32::from(text[end..].starts_with('\n')), end + 1);
    }
    Ok(())
}

fn each_record(
    text: &str,
    separator: u8,
    mut visit: impl FnMut(u32, &StringRecord) -> Result<bool, Fault>,
) -> Result<(), Fault> {
    let mut reader =
        ReaderBuilder::new().delimiter(separator).has_headers(false).flexible(true).from_reader(text.as_bytes());
    let (mut row, mut line, mut start) = (StringRecord::new(), 1, 0);
    let breaks = |bytes: &[u8]| bytes.iter().filter(|&&byte| byte == b'\n').count() as u32;
    while reader
        .read_record(&mut row)
        .map_err(|error| Fault::new(line, error.to_string(), "Save the file again as CSV"))?
    {
        // The reader's own line numbers leave out blank lines.
        let end = reader.position().byte() as usize;
        let raw = &text.as_bytes()[start..end];
        let (blank, written) = raw.split_at(raw.iter().take_while(|byte| b"\r\n".contains(byte)).count());
        line += breaks(blank);
        if end == text.len()
            && row.as_slice().contains('\n')
            && written.iter().filter(|&&byte| byte == b'"').count() % 2 == 1
        {
            return Err(Fault::new(line, "a quote opens here and never closes", "Close or remove the quote"));
        }
        if !visit(line, &row)? {
            break;
        }
        (line, start) = (line + breaks(written), end);
    }
    Ok(())
}
