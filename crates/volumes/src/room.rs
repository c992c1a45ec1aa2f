//! What a volume may take: the host's disk down to its reserve, and its team's quota.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicI64, Ordering};

use aenv_store::Writer;
use rustix::fs::Dir;
use rustix::io::Errno;

use crate::Volume;
use crate::entry::{child, is_dots, open_dir};
use crate::nfs::{inode_name, open_inode};

/// Empty files take no space, so one in this many of the inodes is kept free too.
const INODES_PER_RESERVED: u64 = 50;
/// What a name and its inode count for, so that a quota also bounds the number of empty files.
pub(crate) const BYTES_PER_NAME: u64 = 512;

/// The bytes that a team may still add to its volumes before it is next measured.
#[derive(Debug)]
pub(crate) struct Allowance(AtomicI64);

impl Default for Allowance {
    fn default() -> Self {
        Self(AtomicI64::new(i64::MAX))
    }
}

impl Allowance {
    pub fn set(&self, bytes: u64) {
        self.0.store(bytes.try_into().unwrap_or(i64::MAX), Ordering::Relaxed);
    }

    pub fn take(&self, bytes: u64) {
        self.0.fetch_sub(bytes.cast_signed(), Ordering::Relaxed);
    }
}

impl Volume {
    /// Fails with `EDQUOT` if the team has no room, and with `ENOSPC` if the host has none.
    pub(crate) fn check_room(&self, writer: Writer) -> io::Result<()> {
        if self.allowance.0.load(Ordering::Relaxed) <= 0 {
            return Err(Errno::DQUOT.into());
        }
        let space = rustix::fs::fstatvfs(&self.root)?;
        if self.reserve.room(&space, writer).is_err()
            || space.f_favail < space.f_files / INODES_PER_RESERVED
        {
            return Err(Errno::NOSPC.into());
        }
        Ok(())
    }

    /// Must come before each part of an upload is written. It is quick enough for an async task.
    pub fn admit(&self, bytes: u64) -> io::Result<()> {
        self.check_room(Writer::NewWork)?;
        self.allowance.take(bytes);
        Ok(())
    }

    /// The bytes that the volume's files take. Whatever is deleted during the walk is left out.
    pub fn size(&self) -> io::Result<u64> {
        // A guest can nest directories deeper than any limit on open files, so they wait by handle.
        let (mut directories, mut bytes) = (vec![inode_name(&self.root)?], 0);
        while let Some(name) = directories.pop() {
            let Ok(dir) = open_inode(&self.root, &name) else { continue };
            let Ok(entries) = open_dir(&dir).and_then(Dir::new) else { continue };
            for entry in entries.map_while(Result::ok).filter(|entry| !is_dots(entry.file_name())) {
                let Ok(file) = child(&dir, entry.file_name()) else { continue };
                let metadata = file.metadata()?;
                let names = if metadata.is_dir() { 1 } else { metadata.nlink().max(1) };
                bytes += BYTES_PER_NAME + metadata.blocks() * 512 / names;
                if metadata.is_dir() {
                    directories.push(inode_name(&file)?);
                }
            }
        }
        Ok(bytes)
    }
}
