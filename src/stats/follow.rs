//! Reads a growing file as `tail -F` does, through rotation and truncation.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

const CHUNK: usize = 256 << 10;
/// How much of a file's past is read at the start. It gives a first hot set without replaying a day's log.
const PAST: u64 = 4 << 20;
/// The start of the file, by which one that was truncated and has already grown back is recognised.
const SIGNATURE: usize = 256;

pub struct Follower {
    path: PathBuf,
    open: Option<Open>,
    is_first: bool,
}

struct Open {
    file: File,
    position: u64,
    signature: Vec<u8>,
    /// The position is within a line whose start was not seen.
    is_mid_line: bool,
}

impl Follower {
    pub fn new(path: PathBuf) -> Self {
        Self { path, open: None, is_first: true }
    }

    /// The next whole lines, or nothing if there are none yet.
    pub fn read(&mut self) -> io::Result<Vec<u8>> {
        let open = match &mut self.open {
            Some(open) => open,
            None => {
                let file = File::open(&self.path)?;
                let position =
                    if std::mem::take(&mut self.is_first) { file.metadata()?.len().saturating_sub(PAST) } else { 0 };
                self.open.insert(Open { file, position, signature: Vec::new(), is_mid_line: position > 0 })
            }
        };
        let lines = open.read()?;
        // The old file is read to its end before the new one is opened.
        if lines.is_empty()
            && self.path.metadata().is_ok_and(|new| open.file.metadata().is_ok_and(|old| old.ino() != new.ino()))
        {
            self.open = None;
            return self.read();
        }
        Ok(lines)
    }
}

impl Open {
    fn read_at(&self, position: u64, most: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; most.min(self.file.metadata()?.len().saturating_sub(position) as usize)];
        let length = self.file.read_at(&mut bytes, position)?;
        bytes.truncate(length);
        Ok(bytes)
    }

    fn read(&mut self) -> io::Result<Vec<u8>> {
        let signature = self.read_at(0, SIGNATURE)?;
        if self.file.metadata()?.len() < self.position || !signature.starts_with(&self.signature) {
            (self.position, self.is_mid_line) = (0, false);
        }
        self.signature = signature;
        let mut bytes = self.read_at(self.position, CHUNK)?;
        let Some(end) = memchr::memrchr(b'\n', &bytes) else {
            // No key is as long as a chunk, so such a line is skipped.
            if bytes.len() == CHUNK {
                (self.position, self.is_mid_line) = (self.position + CHUNK as u64, true);
                return Ok(b"\n".to_vec());
            }
            return Ok(Vec::new());
        };
        bytes.truncate(end + 1);
        self.position += bytes.len() as u64;
        if std::mem::take(&mut self.is_mid_line) {
            bytes.drain(..memchr::memchr(b'\n', &bytes).unwrap_or(0));
        }
        Ok(bytes)
    }
}
