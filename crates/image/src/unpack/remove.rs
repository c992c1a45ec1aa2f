//! Removing what lower layers left, for whiteouts and for entries that take its place.

use std::collections::{HashMap, HashSet};
use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::{self, AtFlags, Dir};
use rustix::io::{Errno, Result};

use super::metadata;
use super::resolve::{MAX_DEPTH, open_child};

/// The names that this layer has written, by their directory's inode: a path would not do,
/// as links give one directory many.
#[derive(Default)]
pub(super) struct Written(HashMap<u64, HashSet<Vec<u8>>>);

impl Written {
    pub fn insert(&mut self, dir: u64, name: &[u8]) {
        self.0.entry(dir).or_default().insert(name.to_vec());
    }

    /// Removes `name` and all under it, but for what is written and the directories above that.
    pub fn remove_rest(&self, dir: BorrowedFd<'_>, name: &[u8]) -> Result<()> {
        self.remove(dir, fs::fstat(dir)?.st_ino, name, 0)
    }

    /// Does what [`Self::remove_rest`] does, for every name in `dir`.
    pub fn clear_rest(&self, dir: BorrowedFd<'_>) -> Result<()> {
        self.clear(dir, 0)
    }

    fn remove(&self, dir: BorrowedFd<'_>, inode: u64, name: &[u8], depth: usize) -> Result<()> {
        let keep = self.0.get(&inode).is_some_and(|names| names.contains(name));
        match open_child(dir, name) {
            Ok(child) => self.clear(child.as_fd(), depth + 1)?,
            Err(Errno::NOENT) => return Ok(()),
            Err(Errno::NOTDIR | Errno::LOOP) if keep => return Ok(()),
            Err(Errno::NOTDIR | Errno::LOOP) => return fs::unlinkat(dir, name, AtFlags::empty()),
            Err(error) => return Err(error),
        }
        if keep {
            return Ok(());
        }
        match fs::unlinkat(dir, name, AtFlags::REMOVEDIR) {
            Err(Errno::NOTEMPTY) => Ok(()),
            outcome => outcome,
        }
    }

    fn clear(&self, dir: BorrowedFd<'_>, depth: usize) -> Result<()> {
        if depth > MAX_DEPTH {
            return Err(Errno::NAMETOOLONG);
        }
        let before = fs::fstat(dir)?;
        let entries: Vec<_> = Dir::read_from(dir)?.collect::<Result<_>>()?;
        for name in entries.iter().map(|entry| entry.file_name().to_bytes()) {
            if !matches!(name, b"." | b"..") {
                self.remove(dir, before.st_ino, name, depth)?;
            }
        }
        metadata::restore_times(dir, &before)
    }
}
