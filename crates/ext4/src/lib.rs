//! Reads the files of an ext4 disk without the host's kernel.
//!
//! A guest or a registry may have written the disk, so every number on it is checked before it is
//! used. The disk is never written: a journal that needs recovery is replayed in memory.
#![forbid(unsafe_code)]

mod blocks;
mod directory;
mod geometry;
mod inode;
mod journal;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::{fmt, io};

use parking_lot::Mutex;

pub use self::directory::{Directory, Entry};
use self::geometry::Geometry;
pub use self::inode::{Inode, Time};
use self::journal::Replayed;

/// The number of the root directory's inode.
pub const ROOT: u32 = 2;

/// Fills a buffer from an offset of the disk.
pub type Disk = Box<dyn Fn(&mut [u8], u64) -> io::Result<()> + Send + Sync>;

/// The disk was read, and does not hold what ext4 allows. It travels inside an [`io::Error`].
#[derive(Debug, thiserror::Error)]
#[error("the disk's filesystem cannot be read: {0}")]
pub struct Damaged(&'static str);

impl Damaged {
    pub fn is(error: &io::Error) -> bool {
        error.get_ref().is_some_and(|inner| inner.is::<Self>())
    }
}

fn check(holds: bool, problem: &'static str) -> io::Result<()> {
    if holds { Ok(()) } else { Err(io::Error::other(Damaged(problem))) }
}

/// The little-endian number of `N` bytes at `at`. What lies past the end reads as zero.
fn number<const N: usize>(bytes: &[u8], at: usize) -> u64 {
    let field = bytes.get(at..at + N).unwrap_or_default();
    field.iter().rev().fold(0, |value, byte| value << 8 | u64::from(*byte))
}

/// For a number that was read from four bytes or fewer, or is known to be as small.
fn small(value: u64) -> u32 {
    u32::try_from(value).unwrap_or(u32::MAX)
}

fn length(value: u64) -> usize {
    usize::try_from(value).unwrap_or(usize::MAX)
}

pub struct Filesystem {
    disk: Disk,
    geometry: Geometry,
    /// The blocks whose latest contents are in the journal.
    replayed: BTreeMap<u64, Replayed>,
    /// Directories that have been listed, by their inode, and the bytes that they have on the disk.
    listed: Mutex<(HashMap<u32, Arc<Directory>>, u64)>,
}

impl fmt::Debug for Filesystem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Filesystem").field("geometry", &self.geometry).finish_non_exhaustive()
    }
}

impl Filesystem {
    pub fn open(disk: Disk, disk_bytes: u64) -> io::Result<Self> {
        let geometry = Geometry::read(&disk, disk_bytes)?;
        let mut this = Self { disk, geometry, replayed: BTreeMap::new(), listed: Mutex::default() };
        if let Some(journal) = this.geometry.unrecovered_journal {
            this.replayed = journal::replay(&this, &this.any_inode(journal)?)?;
            this.geometry = Geometry::read(|buffer, at| this.read_disk(buffer, at), disk_bytes)?;
        }
        Ok(this)
    }

    /// The size of the filesystem, which may be less than its disk's.
    pub fn bytes(&self) -> u64 {
        self.geometry.blocks * self.geometry.block_bytes
    }

    /// Adds up the groups, as the superblock's own count is stale on a disk that is in use.
    pub fn free_bytes(&self) -> io::Result<u64> {
        let free = |group| {
            self.descriptor(group).map(|it| number::<2>(&it, 0xc) | number::<2>(&it, 0x2c) << 16)
        };
        let blocks = (0..self.geometry.groups()).map(free).sum::<io::Result<u64>>()?;
        Ok(blocks.min(self.geometry.blocks) * self.geometry.block_bytes)
    }

    fn descriptor(&self, group: u64) -> io::Result<Vec<u8>> {
        let (offset, bytes) = self.geometry.descriptor(group);
        let mut descriptor = vec![0; length(bytes.min(64))];
        self.read_disk(&mut descriptor, offset).map(|()| descriptor)
    }

    /// Where a block is on the disk, in bytes.
    fn offset(&self, block: u64) -> io::Result<u64> {
        check(block < self.geometry.blocks, "a block is past its end")?;
        Ok(block * self.geometry.block_bytes)
    }

    fn read_block(&self, block: u64) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length(self.geometry.block_bytes)];
        self.read_disk(&mut bytes, self.offset(block)?).map(|()| bytes)
    }

    /// Reads the disk as it would be after the recovery of its journal.
    fn read_disk(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let (end, size) = (offset.saturating_add(buffer.len() as u64), self.geometry.block_bytes);
        check(end <= self.bytes(), "a block is past its end")?;
        (self.disk)(buffer, offset)?;
        for (block, replayed) in self.replayed.range(offset / size..end.div_ceil(size)) {
            let (start, newer) = (block * size, replayed.read(self)?);
            let (from, to) = (start.max(offset), (start + size).min(end));
            buffer[length(from - offset)..length(to - offset)]
                .copy_from_slice(&newer[length(from - start)..length(to - start)]);
        }
        Ok(())
    }
}
