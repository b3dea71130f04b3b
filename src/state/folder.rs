//! The state folder. Whoever holds its lock owns the state and the sources' budgets.

use std::fs::{DirBuilder, File, OpenOptions, Permissions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tokio::net::{UnixListener, UnixStream};

const SOCKET: &str = "control.sock";
/// The kernel's limit on a socket's path.
const LONGEST_SOCKET_PATH: usize = 100;

pub struct Folder {
    path: PathBuf,
    lock: File,
}

impl Folder {
    /// Creates the folder if need be. None if another process holds it.
    pub fn try_lock(path: &Path) -> Result<Option<Self>> {
        let context =
            || format!("cannot use the state folder {}. Run as the service's user, or set state_dir", path.display());
        DirBuilder::new().recursive(true).mode(0o750).create(path).with_context(context)?;
        let lock = File::open(path).with_context(context)?;
        match lock.try_lock() {
            Ok(()) => Ok(Some(Self { path: path.to_owned(), lock })),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error).with_context(context),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Staged values are in the state, so others may not read it. A file that root makes goes to the folder's owner,
    /// or a command run with sudo would lock the service out.
    pub(super) fn create_file(&self, name: &str) -> io::Result<()> {
        match OpenOptions::new().write(true).create_new(true).mode(0o660).open(self.path.join(name)) {
            Ok(_) => self.hand_over(name),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            Err(error) => Err(error),
        }
    }

    fn hand_over(&self, name: &str) -> io::Result<()> {
        let (path, folder) = (self.path.join(name), self.lock.metadata()?);
        if path.metadata()?.uid() == 0 {
            std::os::unix::fs::lchown(&path, Some(folder.uid()), Some(folder.gid()))?;
        }
        std::fs::set_permissions(path, Permissions::from_mode(0o660))
    }

    /// The control socket, for the service's user and group only. It gets its name once it has its mode.
    pub fn listen(&self) -> io::Result<UnixListener> {
        let draft = ".control.new";
        let _ = std::fs::remove_file(self.path.join(draft));
        let listener = UnixListener::bind(short_path(&self.path, &self.lock, draft))?;
        self.hand_over(draft)?;
        std::fs::rename(self.path.join(draft), self.path.join(SOCKET))?;
        Ok(listener)
    }

    pub fn stop_listening(&self) {
        let _ = std::fs::remove_file(self.path.join(SOCKET));
    }

    /// Connects to the daemon that holds the folder at `path`, if one does.
    pub async fn connect(path: &Path) -> Result<Option<UnixStream>> {
        let connect = async { UnixStream::connect(short_path(path, &File::open(path)?, SOCKET)).await };
        match connect.await {
            Ok(stream) => Ok(Some(stream)),
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => Ok(None),
            Err(error) => Err(error).with_context(|| {
                format!("cannot reach the daemon through {}. Use sudo, or join the service's group", path.display())
            }),
        }
    }
}

fn short_path(folder: &Path, open: &File, name: &str) -> PathBuf {
    let path = folder.join(name);
    if path.as_os_str().len() <= LONGEST_SOCKET_PATH {
        path
    } else {
        format!("/proc/self/fd/{}/{name}", open.as_raw_fd()).into()
    }
}
