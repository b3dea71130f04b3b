//! Which files have been written to and not closed yet, so that half a list is never applied.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use notify::event::{AccessKind, AccessMode, ModifyKind};
use notify::{Event, EventKind, RecommendedWatcher, RecursiveMode, Watcher};
use parking_lot::Mutex;

use crate::config::FileVersion;
use crate::time::{self, MINUTE, Millis};

/// A writer that has been silent for this long is not waited for.
const PATIENCE: Millis = 10 * MINUTE;

/// By inode: the name under which it was last written to, and when.
#[derive(Default)]
struct Open(HashMap<u64, (PathBuf, Millis)>);

impl Open {
    /// An event names a path, and is handled a moment later. `inode` is what has that name by then, if anything.
    fn follow(&mut self, kind: EventKind, path: &Path, inode: Option<u64>, now: Millis) {
        match kind {
            EventKind::Modify(ModifyKind::Data(_)) => self.0.extend(inode.map(|inode| (inode, (path.to_owned(), now)))),
            // It may have been renamed before its close, or since.
            EventKind::Access(AccessKind::Close(AccessMode::Write)) => {
                self.0.retain(|&open, (name, _)| Some(open) != inode && name != path);
            }
            _ => {}
        }
    }
}

pub struct Writers {
    open: Arc<Mutex<Open>>,
    watcher: Option<RecommendedWatcher>,
    folders: BTreeSet<PathBuf>,
}

impl Writers {
    pub fn new() -> Self {
        let open: Arc<Mutex<Open>> = Arc::default();
        let follower = open.clone();
        let watcher = notify::recommended_watcher(move |event: notify::Result<Event>| {
            let Ok(Event { kind, paths, .. }) = event else { return };
            for path in paths {
                follower.lock().follow(kind, &path, FileVersion::of(&path).map(|version| version.inode), time::now());
            }
        });
        let warn = |error: &_| tracing::warn!("files that are still open for writing will not be noticed: {error}");
        Self { open, watcher: watcher.inspect_err(warn).ok(), folders: BTreeSet::new() }
    }

    /// Watches the folder that a file is really in.
    pub fn watch(&mut self, file: &Path) {
        let file = file.canonicalize().unwrap_or_else(|_| file.to_owned());
        if let Some((watcher, folder)) = self.watcher.as_mut().zip(file.parent())
            && !self.folders.contains(folder)
            && watcher.watch(folder, RecursiveMode::NonRecursive).is_ok()
        {
            self.folders.insert(folder.to_owned());
        }
    }

    pub fn is_open(&self, file: FileVersion) -> bool {
        let (mut open, now) = (self.open.lock(), time::now());
        open.0.retain(|_, (_, at)| now - *at < PATIENCE);
        open.0.contains_key(&file.inode)
    }
}

#[cfg(test)]
mod tests {
    use notify::event::DataChange;

    use super::*;

    #[test]
    fn a_close_counts_whenever_the_file_was_renamed() {
        for (name, inode, stays_open) in
            [("list.tmp", None, false), ("list.csv", Some(7), false), ("other", Some(8), true)]
        {
            let mut open = Open::default();
            open.follow(EventKind::Modify(ModifyKind::Data(DataChange::Any)), Path::new("list.tmp"), Some(7), 0);
            open.follow(EventKind::Access(AccessKind::Close(AccessMode::Write)), Path::new(name), inode, 0);
            assert_eq!(open.0.contains_key(&7), stays_open, "{name}");
        }
    }
}
