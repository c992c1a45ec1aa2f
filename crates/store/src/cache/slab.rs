//! The cache's two files: slots of one chunk each, and a record for each slot.
//!
//! Neither is flushed, and they are written in no set order. A record's checksum covers its key and
//! the slot's bytes, so whatever a crash leaves is either right or seen to be wrong.

use std::fs::{DirBuilder, File};
use std::io::{self, BufReader, Read};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

use rustix::fs::{FallocateFlags, fallocate, fstatvfs};

use crate::chunk::{BlobKey, CHUNK, CHUNK_BYTES, ChunkKey, field, in_memory};
use crate::page_cache::skip_access_times;

/// Blob, chunk number, length and checksum. A length of 0 means that the slot is free.
const RECORD: usize = 32;
/// The records' name carries the format's version.
const RECORDS: &str = "records-1";
const MOST_RESERVED: u64 = 1 << 30;

#[derive(Clone, Copy, Debug)]
pub(super) struct Record {
    pub(super) key: ChunkKey,
    pub(super) length: usize,
    pub(super) checksum: u32,
}

#[derive(Debug)]
pub(super) struct Slab {
    pub(super) chunks: Arc<File>,
    records: File,
}

/// How many slots fit in `limit` bytes, with their records and the filesystem's own blocks.
pub(super) fn capacity(limit: u64) -> usize {
    in_memory(limit.saturating_sub(CHUNK_BYTES) / (CHUNK_BYTES + CHUNK_BYTES / 256))
}

pub(super) fn offset(slot: usize) -> u64 {
    slot as u64 * CHUNK_BYTES
}

/// The most that this many slots and their records take.
pub(super) fn bytes(slots: usize) -> u64 {
    slots as u64 * (CHUNK + RECORD) as u64
}

impl Slab {
    pub(super) fn exists(dir: &Path) -> bool {
        dir.join(RECORDS).exists()
    }

    /// Opens or makes the files, cuts them down to `capacity` slots, and keeps others out.
    pub(super) fn open(dir: &Path, capacity: usize) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
        let mut options = File::options();
        options.read(true).write(true).create(true).mode(0o600);
        let records = options.open(dir.join(RECORDS))?;
        records.try_lock()?;
        let chunks = options.open(dir.join("chunks"))?;
        skip_access_times(&chunks);
        for (file, most) in [(&records, (capacity * RECORD) as u64), (&chunks, offset(capacity))] {
            if file.metadata()?.len() > most {
                file.set_len(most)?;
            }
        }
        Ok(Self { chunks: Arc::new(chunks), records })
    }

    /// Calls `visit` for each slot in turn.
    pub(super) fn load(&self, mut visit: impl FnMut(Option<Record>)) -> io::Result<()> {
        let (mut reader, mut bytes) = (BufReader::new(&self.records), [0; RECORD]);
        for _ in 0..self.records.metadata()?.len() / RECORD as u64 {
            reader.read_exact(&mut bytes)?;
            let blob = BlobKey(u128::from_le_bytes(field(&bytes, 0)));
            let record = Record {
                key: ChunkKey { blob, number: u64::from_le_bytes(field(&bytes, 16)) },
                length: in_memory(u32::from_le_bytes(field(&bytes, 24)).into()),
                checksum: u32::from_le_bytes(field(&bytes, 28)),
            };
            visit((1..=CHUNK).contains(&record.length).then_some(record));
        }
        Ok(())
    }

    pub(super) fn write(&self, slot: usize, key: ChunkKey, bytes: &[u8]) -> io::Result<()> {
        let length = u32::try_from(bytes.len()).map_err(io::Error::other)?;
        let record = [
            &key.blob.0.to_le_bytes()[..],
            &key.number.to_le_bytes(),
            &length.to_le_bytes(),
            &key.checksum(bytes).to_le_bytes(),
        ];
        self.chunks.write_all_at(bytes, offset(slot))?;
        self.records.write_all_at(&record.concat(), (slot * RECORD) as u64)
    }

    /// Fails where one more slot would take space that guests' writes need more.
    pub(super) fn check_space(&self) -> io::Result<()> {
        let disk = fstatvfs(&self.chunks)?;
        let reserve = (disk.f_blocks.saturating_mul(disk.f_frsize) / 20).min(MOST_RESERVED);
        if disk.f_bavail.saturating_mul(disk.f_frsize) >= reserve {
            return Ok(());
        }
        Err(io::Error::new(io::ErrorKind::StorageFull, "the disk is nearly full"))
    }

    /// Frees the space of these slots, which are in ascending order.
    pub(super) fn clear(&self, slots: &[usize]) {
        for group in slots.chunk_by(|slot, next| slot + 1 == *next) {
            // What is left after a failure is within the bound, and is checked before it is used.
            let blank = vec![0; group.len() * RECORD];
            let _ = self.records.write_all_at(&blank, (group[0] * RECORD) as u64);
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = fallocate(&self.chunks, punch, offset(group[0]), offset(group.len()));
        }
    }

    pub(super) fn unlock(&self) {
        // Otherwise the lock ends with the process.
        let _ = self.records.unlock();
    }
}
