//! Numbers, times and tables for people.

use std::fmt;

use jiff::Timestamp;
use jiff::tz::TimeZone;

use crate::time::{self, Millis};

/// `1,234,567`
pub fn number(value: impl TryInto<u64>) -> String {
    let digits = value.try_into().unwrap_or(0).to_string();
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}

/// `1 key`, `2 keys`
pub fn count(value: impl TryInto<u64>, noun: &str) -> String {
    let value = value.try_into().unwrap_or(0);
    format!("{} {noun}{}", number(value), if value == 1 { "" } else { "s" })
}

pub fn rate(each_second: f64) -> String {
    if each_second > 0.0 && each_second < 0.1 {
        "under 0.1/s".into()
    } else if each_second < 10.0 && each_second > 0.0 {
        format!("{each_second:.1}/s")
    } else {
        format!("{}/s", number(each_second.round() as u64))
    }
}

pub fn percent(share: f64) -> String {
    format!("{}%", (share * 1000.0).round() / 10.0)
}

pub fn bytes(value: u64) -> String {
    let unit = [(1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")].into_iter().find(|(size, _)| value >= *size);
    unit.map_or(format!("{value} B"), |(size, name): (u64, _)| format!("{:.1} {name}", value as f64 / size as f64))
}

pub fn local(at: Timestamp, zone: &TimeZone) -> String {
    let pattern = if at.as_second() % 60 == 0 { "%a %F %H:%M" } else { "%a %F %T" };
    format!("{} {}", zone.to_datetime(at).strftime(pattern), zone.iana_name().unwrap_or("UTC"))
}

/// `in 5m`, `3s ago`
pub fn relative(at: Timestamp) -> String {
    match at.as_millisecond() - Timestamp::now().as_millisecond() {
        -99..=99 => "now".into(),
        ahead @ 100.. => format!("in {}", time::human(ahead)),
        behind => format!("{} ago", time::human(-behind as Millis)),
    }
}

/// Text from a key or a row, without the control characters that could drive a terminal.
pub fn safe(text: &str) -> String {
    text.chars()
        .flat_map(|c| if c.is_control() && c != '\n' { c.escape_default().collect() } else { vec![c] })
        .collect()
}

/// Writes rows in columns. The first row is the heading, and a heading that starts with `>` aligns right.
pub fn table(f: &mut fmt::Formatter<'_>, heading: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> fmt::Result {
    let mut rows: Vec<Vec<String>> = rows.into_iter().collect();
    rows.insert(0, heading.iter().map(|name| name.trim_start_matches('>').to_uppercase()).collect());
    let widths: Vec<usize> = (0..heading.len())
        .map(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0))
        .collect();
    for row in &rows {
        let cell = |((cell, &width), name): ((&String, &usize), &&str)| {
            if name.starts_with('>') { format!("{cell:>width$}") } else { format!("{cell:width$}") }
        };
        writeln!(f, "{}", row.iter().zip(&widths).zip(heading).map(cell).collect::<Vec<_>>().join("  ").trim_end())?;
    }
    Ok(())
}

/// CSV that Excel opens as UTF-8, and in which it takes no cell for a formula or rounds it as a number.
pub fn spreadsheet<const N: usize>(heading: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut writer =
        csv::WriterBuilder::new().terminator(csv::Terminator::CRLF).from_writer("\u{feff}".as_bytes().to_vec());
    let guard = |cell: String| {
        let is_fragile_number = cell.parse::<f64>().is_ok()
            && (cell.len() > 11 || cell.parse::<u64>().map(|number| number.to_string()).as_ref() != Ok(&cell));
        // Where the list separator is a semicolon, Excel also starts a cell after one.
        let cell = ["=", "+", "-", "@"]
            .iter()
            .fold(cell, |cell, sign| cell.replace(&format!(";{sign}"), &format!(";'{sign}")));
        if is_fragile_number || cell.trim_start().starts_with(['=', '+', '-', '@']) { format!("'{cell}") } else { cell }
    };
    for row in [heading.map(String::from)].into_iter().chain(rows) {
        writer.write_record(row.map(guard)).expect("memory takes writes");
    }
    String::from_utf8_lossy(&writer.into_inner().expect("memory takes writes")).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_cell_becomes_a_formula_or_loses_digits() {
        let cells = ["=1+1", "@SUM(A1)", "-5", "a;=1", "007", "1e5", "18446744073709551615", "1001", "a,\"b\""];
        let expected = "\u{feff}id\r\n'=1+1\r\n'@SUM(A1)\r\n'-5\r\na;'=1\r\n'007\r\n'1e5\r\n'18446744073709551615\r\n1001\r\n\"a,\"\"b\"\"\"\r\n";
        assert_eq!(spreadsheet(["id"], cells.map(|cell| [cell.to_owned()])), expected);
    }
}
