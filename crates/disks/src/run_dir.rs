//! Where the daemon keeps its socket and its mounts.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use aenv_ublk::Owner;

/// A directory inside `run_dir` that only its owner can enter. That is all that guards the socket
/// and the exports, whose files are open to anyone who is handed one.
#[derive(Debug)]
pub(crate) struct RunDir {
    path: PathBuf,
    dir: File,
}

impl RunDir {
    const NAME: &str = "diskd";

    pub(crate) fn create(run_dir: &Path) -> io::Result<Self> {
        fs::create_dir_all(run_dir.join(Self::NAME))?;
        let opened = Self::open(run_dir)?;
        opened.dir.set_permissions(Permissions::from_mode(0o700))?;
        Ok(opened)
    }

    pub(crate) fn open(run_dir: &Path) -> io::Result<Self> {
        let path = std::path::absolute(run_dir)?.join(Self::NAME);
        Ok(Self { dir: File::open(&path)?, path })
    }

    /// A name for the socket that fits in `sun_path`, however long the directory's own is.
    pub(crate) fn socket(&self) -> PathBuf {
        format!("/proc/self/fd/{}/socket", self.dir.as_raw_fd()).into()
    }

    pub(crate) fn mount_point(&self) -> PathBuf {
        self.path.join("files")
    }

    pub(crate) fn trees(&self) -> PathBuf {
        self.path.join("trees")
    }

    /// The mark on the block devices of this directory's daemons. It names what the lock is on, so
    /// no two living daemons have the same, whatever their namespaces.
    pub(crate) fn device_owner(&self) -> io::Result<Owner> {
        let metadata = self.dir.metadata()?;
        Ok(Owner(metadata.dev().rotate_left(32) ^ metadata.ino()))
    }

    /// Claims the directory for one daemon.
    pub(crate) fn try_lock(&self) -> Result<(), fs::TryLockError> {
        self.dir.try_lock()
    }

    /// Closing is not enough where a child that is being spawned shares the descriptor.
    pub(crate) fn unlock(&self) -> io::Result<()> {
        self.dir.unlock()
    }
}
