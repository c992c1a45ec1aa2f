//! Files that are still being written.
//!
//! Several processes share `staging/`. Each writer holds a lock on its file, which is how a
//! sweep tells a dead writer's file from a live one's.

use std::borrow::Borrow;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use aenv_types::random_hex;

/// A file in `staging/`, deleted on drop unless [`Store::commit`](crate::Store::commit) took it.
#[derive(Debug)]
pub struct Staged {
    file: File,
    pub(crate) path: PathBuf,
}

impl Staged {
    pub(crate) fn create(staging: &Path) -> io::Result<Self> {
        loop {
            let path = staging.join(random_hex::<16>());
            let file =
                File::options().read(true).write(true).create_new(true).mode(0o600).open(&path)?;
            let staged = Self { file, path };
            staged.file.lock()?;
            // A sweep can take the file between its creation and the lock.
            if staged.file.metadata()?.nlink() > 0 {
                return Ok(staged);
            }
        }
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// Removes the file's name, which is quick. Freeing its blocks is left to the drop.
    pub fn unlink(&self) {
        // The name is gone already after a commit, and the next sweep mends any other failure.
        let _ = fs::remove_file(&self.path);
    }
}

impl Borrow<File> for Staged {
    fn borrow(&self) -> &File {
        &self.file
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        self.unlink();
    }
}

/// Deletes the files whose writers have died.
pub(super) fn sweep(staging: &Path) -> io::Result<()> {
    for entry in fs::read_dir(staging)? {
        let path = entry?.path();
        let removed = File::open(&path).and_then(|file| match file.try_lock() {
            Ok(()) => fs::remove_file(&path),
            Err(fs::TryLockError::WouldBlock) => Ok(()),
            Err(fs::TryLockError::Error(error)) => Err(error),
        });
        match removed {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => {}
        }
    }
    Ok(())
}
