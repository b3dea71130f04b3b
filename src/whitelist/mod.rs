//! A file, query or feed to ids.
//!
//! Each file format yields rows of cells. [`columns`] finds the ids among them and [`cell`] refuses the damaged ones.

mod cell;
mod columns;
mod json;
mod list;
mod text;
mod xlsx;

use std::io::Read;
use std::path::Path;
use std::time::Duration;

use encoding_rs::Encoding;

use crate::config::FileVersion;
use crate::key::KeySpace;
use crate::problem::Problem;
pub use list::{IdList, ListBuilder};

pub const MAX_FILE_BYTES: u64 = 1 << 30;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Reading {
    /// Empty means the placeholders' names, or the file's only column.
    pub columns: Vec<String>,
    pub sheet: Option<String>,
    pub encoding: &'static Encoding,
}

/// A problem in a list whose file the caller knows.
#[derive(Debug, thiserror::Error)]
#[error("{cause}. {remedy}")]
pub struct Fault {
    pub line: Option<u32>,
    pub cause: String,
    pub remedy: &'static str,
}

impl Fault {
    fn new(line: impl Into<Option<u32>>, cause: impl Into<String>, remedy: &'static str) -> Self {
        Self { line: line.into(), cause: cause.into(), remedy }
    }
}

/// Reads a whole file, once it has stopped changing.
pub fn read_bytes(path: &Path) -> Result<Vec<u8>, Problem> {
    const QUIET: Duration = Duration::from_millis(150);
    let unreadable = |error| Problem::unreadable(path, &error);
    for _ in 0..20 {
        let (before, meta) = (FileVersion::of(path), path.metadata().map_err(unreadable)?);
        if meta.len() > MAX_FILE_BYTES {
            return Err(too_large(path));
        }
        let bytes = read_stream(path, std::fs::File::open(path).map_err(unreadable)?)?;
        std::thread::sleep(QUIET.saturating_sub(meta.modified().map_err(unreadable)?.elapsed().unwrap_or(QUIET)));
        if !meta.is_file() || FileVersion::of(path) == before {
            return Ok(bytes);
        }
    }
    Err(Problem::new(path, None, "it is still being written", "Write it under another name, then rename it"))
}

pub fn read_stream(name: &Path, stream: impl Read) -> Result<Vec<u8>, Problem> {
    let mut bytes = Vec::new();
    stream.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes).map_err(|error| Problem::unreadable(name, &error))?;
    if bytes.len() as u64 > MAX_FILE_BYTES { Err(too_large(name)) } else { Ok(bytes) }
}

fn too_large(path: &Path) -> Problem {
    Problem::new(path, None, "it is larger than the limit of 1 GiB", "Keep only the column of ids")
}

/// The ids in a file's bytes, in order and without repeats. `path` names the file in messages.
pub fn parse(path: &Path, bytes: &[u8], reading: &Reading, space: &KeySpace) -> Result<IdList, Problem> {
    let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    let list = if bytes.starts_with(b"PK\x03\x04") {
        xlsx::parse(bytes, reading, space)
    } else if bytes.starts_with(b"\xd0\xcf\x11\xe0") {
        Err(Fault::new(
            None,
            "this is an old or password-protected Excel file",
            "Save it as .xlsx or CSV, with no password",
        ))
    } else {
        let (text, ..) = reading.encoding.decode(bytes);
        let is_json =
            extension == "json" || (extension != "csv" && extension != "txt" && text.trim_start().starts_with('['));
        if is_json { json::parse(&text, reading, space) } else { text::parse(&text, &extension, reading, space) }
    };
    list.map_err(|fault| Problem::new(path, fault.line.map(|line| line as usize), fault.cause, fault.remedy))
}

/// The ids written in a schedule file. They are taken exactly, with no trimming.
pub fn inline(rows: &[Vec<String>], line: u32, space: &KeySpace) -> Result<IdList, Fault> {
    let mut list = ListBuilder::default();
    for row in rows {
        let cells: Vec<&str> = row.iter().map(String::as_str).collect();
        list.push(&cell::id(&cells, space, cell::keys_stand_out(space)).map_err(|damage| damage.at(line, ""))?, line)?;
    }
    list.finish()
}

#[cfg(test)]
mod tests;
