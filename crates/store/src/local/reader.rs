//! Reading a local blob by range.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use aenv_types::BlobId;
use rustix::fs::{Advice, fadvise};

use super::descriptors::BlobFile;
use crate::chunk::{self, BlobKey, CHUNK_BYTES, Piece, Space, in_memory};
use crate::page_cache::PageCache;
use crate::{Result, StoreError, mode};

/// A guest reads this much at once only in going through a large file.
const LARGE_READ: usize = 256 << 10;

#[derive(Debug)]
pub(crate) struct Reader {
    file: BlobFile,
    size: u64,
    pages: Arc<PageCache>,
    /// Each chunk's checksum, and whether it has been seen to hold. Empty if none are recorded.
    checks: Vec<(u32, AtomicBool)>,
    read_in_bulk: AtomicBool,
}

impl Reader {
    pub(crate) fn new(file: BlobFile, size: u64, sums: Vec<u32>, pages: Arc<PageCache>) -> Self {
        let checks = sums.into_iter().map(|checksum| (checksum, false.into())).collect();
        Self { file, size, pages, checks, read_in_bulk: false.into() }
    }

    /// The range must be within the blob. The first read to touch a chunk checks all of it.
    pub(crate) fn read(&self, id: &BlobId, buffer: &mut [u8], offset: u64) -> Result<()> {
        let file = self.file.open().map_err(|error| StoreError::io("open", id, error))?;
        let read = |buffer: &mut [u8], offset| {
            let read = self.pages.read(&file, buffer, offset);
            read.map_err(|error| StoreError::io("read", id, error))
        };
        // Has the kernel read twice as far ahead. Not for memory: what is read ahead of it and
        // never asked for would stay in the page cache.
        let in_bulk = buffer.len() >= LARGE_READ && mode::current().keep_cached;
        if in_bulk && !self.read_in_bulk.swap(true, Ordering::Relaxed) {
            let _ = fadvise(&file, 0, None, Advice::Sequential);
        }
        let length = buffer.len() as u64;
        read(buffer, offset)?;
        for index in chunk::covering(offset, length) {
            let Some((checksum, checked)) = self.checks.get(in_memory(index)) else { break };
            if checked.load(Ordering::Relaxed) {
                continue;
            }
            let piece = Piece::new(index, offset, length);
            let (key, part) =
                (BlobKey::of(id).chunk(Space::Data, index), &mut buffer[piece.in_buffer]);
            let found = if part.len() == chunk::length(index, self.size) {
                key.checksum(part)
            } else {
                let mut whole = vec![0; chunk::length(index, self.size)];
                read(&mut whole, index * CHUNK_BYTES)?;
                part.copy_from_slice(&whole[piece.in_chunk]);
                key.checksum(&whole)
            };
            if found != *checksum {
                return Err(StoreError::chunk(id, index));
            }
            checked.store(true, Ordering::Relaxed);
        }
        Ok(())
    }
}
