//! Telling whether a file has changed without reading it.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// A file's identity, size and time of change. Unlike the modification time, that cannot be set back.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FileVersion {
    pub inode: u64,
    bytes: u64,
    changed: (i64, i64),
}

impl FileVersion {
    pub fn of(path: &Path) -> Option<Self> {
        path.metadata().ok().map(|meta| Self {
            inode: meta.ino(),
            bytes: meta.len(),
            changed: (meta.ctime(), meta.ctime_nsec()),
        })
    }
}
