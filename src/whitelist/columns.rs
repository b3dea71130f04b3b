//! Finds the ids in a table that may have titles, a header and other columns.

use super::cell::{self, Damage, trim};
use super::{Fault, IdList, ListBuilder, Reading};
use crate::key::{IdKind, KeySpace};
use crate::problem::quote;

/// How many rows with content are looked at to find the layout.
pub const HEAD_ROWS: usize = 30;

const TOTAL_LABELS: [&str; 6] = ["total", "grand total", "sum", "合计", "总计", "汇总"];

#[derive(Clone)]
pub struct Row {
    pub line: u32,
    pub cells: Vec<String>,
}

impl Row {
    pub fn new<'a>(line: u32, cells: impl Iterator<Item = &'a str>) -> Self {
        Self { line, cells: cells.map(|cell| trim(cell).to_owned()).collect() }
    }

    pub fn is_blank(&self) -> bool {
        self.cells.iter().all(String::is_empty)
    }

    fn pick(&self, columns: &[usize]) -> Vec<&str> {
        columns.iter().map(|&column| self.cells.get(column).map_or("", String::as_str)).collect()
    }
}

/// `Product ID` is the column `product_id`.
pub fn same_name(cell: &str, name: &str) -> bool {
    let letters = |text: &str| text.to_lowercase().replace([' ', '_', '-', '\u{a0}'], "");
    letters(cell) == letters(name)
}

pub fn wanted<'a>(reading: &'a Reading, space: &'a KeySpace) -> &'a [String] {
    if reading.columns.is_empty() { space.template.names() } else { &reading.columns }
}

fn is_free_text(space: &KeySpace) -> bool {
    space.kinds.iter().all(|kind| matches!(kind, IdKind::Text | IdKind::UrlText))
}

/// The header row that names the wanted columns, and their positions.
pub fn find_header<'a>(head: &'a [Row], reading: &Reading, space: &KeySpace) -> Option<(&'a Row, Vec<usize>)> {
    let named = |row: &'a Row, names: &[String]| -> Option<Vec<usize>> {
        names.iter().map(|name| row.cells.iter().position(|cell| same_name(cell, name))).collect()
    };
    let (index, columns) = head.iter().enumerate().find_map(|(index, row)| {
        let keys = || named(row, &["key".into()]).filter(|_| reading.columns.is_empty());
        Some((index, named(row, wanted(reading, space)).or_else(keys)?))
    })?;
    // Rows above a header are titles. If they could be ids, this is no header but a row like any other.
    let could_be_id = |row: &Row| {
        let cells = row.pick(&columns);
        cell::id(&cells, space, true).is_ok()
            && !is_comment(&row.cells[0], space)
            && !(is_free_text(space) && cells[0].contains(' '))
    };
    (!head[..index].iter().any(could_be_id)).then_some((&head[index], columns))
}

/// `#promo` can be a text id, so there a comment needs a space after its `#`.
pub fn is_comment(cell: &str, space: &KeySpace) -> bool {
    cell.strip_prefix('#').is_some_and(|rest| !is_free_text(space) || rest.is_empty() || rest.starts_with([' ', '#']))
}

pub struct Picker<'a> {
    space: &'a KeySpace,
    pub columns: Vec<usize>,
    /// Rows up to this line are titles and the header.
    pub header_line: u32,
    header: Vec<String>,
    /// How many cells a row may fill before its columns cannot be trusted.
    width: usize,
    keys: bool,
    /// A row of one integer can only be an id.
    takes_bare_integers: bool,
    list: ListBuilder,
    totals: Totals,
}

/// The sum and the count of the ids so far.
#[derive(Default)]
struct Totals(u64, u64);

impl Totals {
    /// A row that is labelled as a total, and under the ids has nothing, their sum or their count. Any other is added.
    fn is_total_row<'c>(&mut self, id: &str, mut others: impl Iterator<Item = &'c str>) -> bool {
        let (Self(sum, count), number) = (self, id.parse::<u64>().ok());
        let is_label =
            |cell: &str| TOTAL_LABELS.iter().any(|label| same_name(cell.trim_end_matches([':', '：']), label));
        let is_total =
            *count > 0 && (id.is_empty() || [Some(*sum), Some(*count)].contains(&number)) && others.any(is_label);
        if !is_total {
            (*sum, *count) = (sum.wrapping_add(number.unwrap_or(0)), *count + 1);
        }
        is_total
    }
}

impl<'a> Picker<'a> {
    /// `head` is the table's first rows, without the blank ones.
    pub fn new(head: &[Row], reading: &Reading, space: &'a KeySpace) -> Result<Self, Fault> {
        let (header, columns) = match find_header(head, reading, space) {
            Some((header, columns)) => (Some(header), columns),
            None => without_header(head, reading, space)?,
        };
        let header_line = header.map_or(0, |row| row.line);
        if let Some(row) = header
            && let Some(name) = row
                .pick(&columns)
                .into_iter()
                .find(|name| row.cells.iter().filter(|cell| same_name(cell, name)).count() > 1)
        {
            return Err(Fault::new(row.line, format!("two columns are named {}", quote(name)), "Rename one"));
        }
        let mut body = head.iter().filter(|row| row.line > header_line && !is_comment(&row.cells[0], space));
        let keys = cell::keys_stand_out(space) || body.all(|row| space.id_of(row.pick(&columns)[0]).is_some());
        let last = columns.last().map_or(0, |last| last + 1);
        let (header, width) = header.map_or((Vec::new(), last), |row| {
            (row.pick(&columns).into_iter().map(str::to_owned).collect(), row.cells.len())
        });
        let is_integer = |text: &String| IdKind::Integer.check(text).is_ok();
        let takes_bare_integers = space.kinds == [IdKind::Integer]
            && columns == [0]
            && !header.iter().chain([&space.template.render("1")]).any(is_integer);
        Ok(Self {
            takes_bare_integers,
            space,
            columns,
            header_line,
            header,
            width,
            keys,
            list: ListBuilder::default(),
            totals: Totals::default(),
        })
    }

    /// Takes any row of the table. `name` gives a spreadsheet's name for a column of this row.
    pub fn take<'c>(
        &mut self,
        line: u32,
        count: usize,
        cell: impl Fn(usize) -> &'c str,
        name: impl Fn(usize) -> String,
    ) -> Result<(), Fault> {
        if self.takes_bare_integers && count == 1 && line > self.header_line && IdKind::Integer.check(cell(0)).is_ok() {
            return self.list.push(cell(0), line);
        }
        let cell = |column| if column < count { trim(cell(column)) } else { "" };
        if line <= self.header_line || (0..count).all(|column| cell(column).is_empty()) {
            return Ok(());
        }
        let (one, many);
        let cells: &[&str] = if let [column] = self.columns[..] {
            one = [cell(column)];
            &one
        } else {
            many = self.columns.iter().map(|&column| cell(column)).collect::<Vec<_>>();
            &many
        };
        let id = cell::id(cells, self.space, self.keys);
        // Exports that were joined repeat their header.
        let repeats_header = self.header.first().is_some_and(|name| name == cells[0]);
        if repeats_header || (is_comment(cell(0), self.space) && (self.columns[0] == 0 || id.is_err())) {
            return Ok(());
        }
        if count > 1
            && self.totals.is_total_row(cells[0], (0..count).filter(|column| !self.columns.contains(column)).map(cell))
        {
            return Ok(());
        }
        let overflows = (self.width..count).any(|column| !cell(column).is_empty());
        let id = match id {
            _ if overflows => Err(Damage {
                cause: "this row has more cells than the rows before it".into(),
                remedy: "Put text that holds the separator in quotes",
            }),
            Err(_) if cells.contains(&"") => {
                Err(Damage { cause: "this row has no id".into(), remedy: "Fill it in, or remove the row" })
            }
            id => id,
        };
        self.list.push(&id.map_err(|damage| damage.at(line, &name(self.columns[0])))?, line)
    }

    pub fn finish(self) -> Result<IdList, Fault> {
        self.list.finish()
    }
}

/// A table needs no header when it has just the columns of an id.
fn without_header<'a>(
    head: &'a [Row],
    reading: &Reading,
    space: &KeySpace,
) -> Result<(Option<&'a Row>, Vec<usize>), Fault> {
    let rows: Vec<&Row> = head.iter().filter(|row| !is_comment(&row.cells[0], space)).collect();
    let width = rows.iter().map(|row| row.cells.len()).max().unwrap_or(0);
    let filled = |row: &Row, column: usize| row.cells.get(column).is_some_and(|cell| !cell.is_empty());
    let used: Vec<usize> =
        (0..width).filter(|&column| rows.iter().filter(|row| filled(row, column)).count() * 2 >= rows.len()).collect();
    let columns = if used.is_empty() { vec![0] } else { used };
    // Words, where an id cannot be words. A slip such as `l001` is neither a title nor an id.
    let is_caption = |row: &&&Row| {
        let cells = row.pick(&columns);
        let wordy = |cell: &&str| {
            !cell.starts_with(|c: char| c.is_numeric()) && (cell.contains(' ') || !cell.contains(char::is_numeric))
        };
        !is_free_text(space) && cells.iter().all(wordy) && cell::id(&cells, space, true).is_err()
    };
    let header = rows.iter().take_while(is_caption).last().copied();
    let fits = columns.len() == 1 || columns.len() == space.kinds.len();
    if fits && (header.is_none() || reading.columns.is_empty()) {
        return Ok((header.filter(|row| rows.last().is_some_and(|last| last.line > row.line)), columns));
    }
    let shown = header.or_else(|| {
        rows.iter().rev().max_by_key(|row| (0..width).filter(|&column| filled(row, column)).count()).copied()
    });
    let (line, cells) = shown.map_or((None, Vec::new()), |row| (Some(row.line), row.pick(&columns)));
    let list = |names: &mut dyn Iterator<Item = &str>| names.take(20).map(quote).collect::<Vec<_>>().join(", ");
    let cause = format!(
        "there is no column {}; the columns are {}",
        list(&mut wanted(reading, space).iter().map(String::as_str)),
        list(&mut cells.iter().copied())
    );
    let remedy = if cells.iter().any(|cell| cell.contains([char::REPLACEMENT_CHARACTER, '\0'])) {
        "Set the rule's column to the header of the ids, and its encoding, such as \"gbk\", since the header does not decode"
    } else {
        "Set the rule's column to the header of the ids, or list one id on each line"
    };
    Err(Fault::new(line, cause, remedy))
}
