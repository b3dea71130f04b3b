//! Lists saved by a spreadsheet, read cell by cell so that a large sheet is never held whole.

use std::io::Cursor;

use calamine::{DataRef, Reader, SheetVisible, Xlsx, XlsxError};

use super::cell::{AS_TEXT, Damage, EXACT_DIGITS};
use super::columns::{HEAD_ROWS, Picker, Row};
use super::{Fault, IdList, Reading};
use crate::key::KeySpace;
use crate::problem::quote;

/// Excel's own limit.
const MAX_COLUMNS: usize = 16_384;

/// A row, and why some of its cells cannot be ids.
struct SheetRow {
    row: Row,
    damaged: Vec<(usize, &'static str)>,
}

pub fn parse(bytes: &[u8], reading: &Reading, space: &KeySpace) -> Result<IdList, Fault> {
    let broken = |error: XlsxError| {
        Fault::new(None, format!("this is not a whole xlsx file: {error}"), "Save it again as .xlsx or CSV")
    };
    let mut book = Xlsx::new(Cursor::new(bytes)).map_err(broken)?;
    let chosen = |sheet: &&calamine::Sheet| match &reading.sheet {
        Some(name) => sheet.name.to_lowercase() == name.to_lowercase(),
        None => sheet.visible == SheetVisible::Visible,
    };
    let Some(sheet) = book.sheets_metadata().iter().find(chosen).map(|sheet| sheet.name.clone()) else {
        let cause = format!(
            "there is no sheet {}; the sheets are {}",
            quote(reading.sheet.as_deref().unwrap_or("")),
            book.sheet_names().join(", ")
        );
        return Err(Fault::new(None, cause, "Set the rule's sheet to one of them"));
    };
    let mut cells = book.worksheet_cells_reader(&sheet).map_err(broken)?;
    let mut ahead = cells.next_cell().map_err(broken)?;
    let mut next_row = || -> Result<Option<SheetRow>, Fault> {
        let Some(line) = ahead.as_ref().map(|cell| cell.get_position().0) else { return Ok(None) };
        let mut row = SheetRow { row: Row { line: line + 1, cells: Vec::new() }, damaged: Vec::new() };
        while let Some(cell) = ahead.take_if(|cell| cell.get_position().0 == line) {
            let column = (cell.get_position().1 as usize).min(MAX_COLUMNS);
            let (text, damage) = text(cell.get_value());
            row.row.cells.resize(column.max(row.row.cells.len()), String::new());
            row.row.cells.push(super::cell::trim(&text).to_owned());
            row.damaged.extend(damage.map(|damage| (column, damage)));
            ahead = cells.next_cell().map_err(broken)?;
        }
        Ok(Some(row))
    };

    let mut head = Vec::new();
    while head.len() < HEAD_ROWS
        && let Some(row) = next_row()?
    {
        head.extend(Some(row).filter(|row| !row.row.is_blank()));
    }
    let mut picker = Picker::new(&head.iter().map(|row| row.row.clone()).collect::<Vec<_>>(), reading, space)?;
    for row in head.into_iter().map(Ok).chain(std::iter::from_fn(|| next_row().transpose())) {
        let SheetRow { row, damaged } = row?;
        let name = |column| format!("{}{}", letters(column), row.line);
        if let Some(&(column, cause)) =
            damaged.iter().find(|(column, _)| row.line > picker.header_line && picker.columns.contains(column))
        {
            return Err(Damage { cause: cause.into(), remedy: AS_TEXT }.at(row.line, &name(column)));
        }
        // Cells cannot shift in a sheet as they can in CSV, so notes beside the table do no harm.
        let count = row.cells.len().min(picker.columns.iter().max().map_or(0, |last| last + 1));
        picker.take(row.line, count, |column| &row.cells[column], name)?;
    }
    picker.finish()
}

fn text(value: &DataRef) -> (String, Option<&'static str>) {
    match value {
        DataRef::Empty => (String::new(), None),
        DataRef::String(text) => (text.clone(), None),
        DataRef::SharedString(text) => ((*text).to_owned(), None),
        DataRef::Int(number) => (number.to_string(), None),
        DataRef::Float(number) => {
            let rounded = number.abs() >= 10f64.powi(EXACT_DIGITS as i32);
            (
                number.to_string(),
                rounded.then_some("it is a number of more than 15 digits, so its last digits are already lost"),
            )
        }
        DataRef::DateTime(_) | DataRef::DateTimeIso(_) | DataRef::DurationIso(_) => {
            ("0-0".into(), Some("the spreadsheet turned it into a date"))
        }
        DataRef::Bool(value) => (value.to_string(), Some("it is a truth value")),
        DataRef::Error(error) => (format!("0{error}"), Some("it is a formula's error")),
    }
}

fn letters(column: usize) -> String {
    let last = char::from(b'A' + (column % 26) as u8);
    if column < 26 { last.into() } else { format!("{}{last}", letters(column / 26 - 1)) }
}
