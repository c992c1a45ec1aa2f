//! The unit in which blobs are checked, packed, fetched and cached.

use std::ops::Range;

use aenv_types::BlobId;

/// Bytes in a chunk. A blob's last one may be shorter.
pub const CHUNK: usize = 64 << 10;
pub(crate) const CHUNK_BYTES: u64 = CHUNK as u64;

/// A blob's id as a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct BlobKey(pub(crate) u128);

impl BlobKey {
    pub(crate) fn of(id: &BlobId) -> Self {
        let digits = id.as_str().chars().filter_map(|digit| digit.to_digit(16));
        Self(digits.fold(0, |key, digit| key << 4 | u128::from(digit)))
    }

    pub(crate) fn id(self) -> Option<BlobId> {
        let hex = format!("{:032x}", self.0);
        [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-").parse().ok()
    }

    pub(crate) fn chunk(self, space: Space, index: u64) -> ChunkKey {
        ChunkKey { blob: self, number: (space as u64) << 56 | index }
    }
}

/// Which of the byte strings that belong to a blob a chunk is part of.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Space {
    Data,
    /// The end of its packed form.
    Table,
    /// What a link stands for.
    Target,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ChunkKey {
    pub(crate) blob: BlobKey,
    pub(crate) number: u64,
}

impl ChunkKey {
    /// The checksum covers the key too, so that good bytes in the wrong place are caught.
    pub(crate) fn checksum(self, bytes: &[u8]) -> u32 {
        let blob = crc32c::crc32c(&self.blob.0.to_le_bytes());
        crc32c::crc32c_append(crc32c::crc32c_append(blob, &self.number.to_le_bytes()), bytes)
    }
}

/// Where a chunk meets a read.
pub(crate) struct Piece {
    pub(crate) index: u64,
    pub(crate) in_chunk: Range<usize>,
    pub(crate) in_buffer: Range<usize>,
}

impl Piece {
    pub(crate) fn new(index: u64, offset: u64, length: u64) -> Self {
        let first = index * CHUNK_BYTES;
        let (start, end) = (first.max(offset), (offset + length).min(first + CHUNK_BYTES));
        let from = |origin| in_memory(start - origin)..in_memory(end - origin);
        Self { index, in_chunk: from(first), in_buffer: from(offset) }
    }
}

/// The chunks that hold any of these bytes.
pub(crate) fn covering(offset: u64, length: u64) -> Range<u64> {
    offset / CHUNK_BYTES..(offset + length).div_ceil(CHUNK_BYTES)
}

/// The length of a chunk of a blob of `size` bytes.
pub(crate) fn length(index: u64, size: u64) -> usize {
    in_memory((size - index * CHUNK_BYTES).min(CHUNK_BYTES))
}

/// A length or offset within something held in memory.
pub(crate) fn in_memory(count: u64) -> usize {
    usize::try_from(count).expect("what is in memory is smaller than the address space")
}

/// The field of `N` bytes at `at` in a record.
pub(crate) fn field<const N: usize>(record: &[u8], at: usize) -> [u8; N] {
    let mut bytes = [0; N];
    bytes.copy_from_slice(&record[at..at + N]);
    bytes
}
