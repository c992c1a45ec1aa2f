//! A blob as the shared store has it: chunks compressed one by one, a table, and a footer.
//!
//! The table has each chunk's stored length and the checksum of its plain bytes. A length of 0
//! means zeros, the plain length means the plain bytes, and any other a zstd frame.

use std::io;
use std::ops::Range;

use aenv_types::BlobId;
use zstd::bulk::{Compressor, Decompressor};

use crate::chunk::{self, BlobKey, CHUNK, CHUNK_BYTES, Space, field, in_memory};

/// Its last byte is the version.
const MAGIC: &[u8; 8] = b"aenvpak1";
/// The plain size, a checksum of that and the table, and the magic.
pub(crate) const FOOTER: usize = 20;
const ENTRY: usize = 8;
const LEVEL: i32 = 1;

/// Packs a blob, given its chunks in order.
pub(crate) struct Packer {
    blob: BlobKey,
    zstd: Compressor<'static>,
    table: Vec<u8>,
    size: u64,
}

impl Packer {
    pub(crate) fn new(blob: BlobKey) -> io::Result<Self> {
        Ok(Self { blob, zstd: Compressor::new(LEVEL)?, table: Vec::new(), size: 0 })
    }

    pub(crate) fn add(&mut self, plain: &[u8], checksum: u32, out: &mut Vec<u8>) -> io::Result<()> {
        static ZEROS: [u8; CHUNK] = [0; CHUNK];
        let before = out.len();
        if plain != &ZEROS[..plain.len()] {
            let frame = self.zstd.compress(plain)?;
            out.extend_from_slice(if frame.len() < plain.len() { &frame } else { plain });
        }
        let length = u32::try_from(out.len() - before).map_err(io::Error::other)?;
        self.table.extend_from_slice(&length.to_le_bytes());
        self.table.extend_from_slice(&checksum.to_le_bytes());
        self.size += plain.len() as u64;
        Ok(())
    }

    /// Returns the *tail*: the table and the footer.
    pub(crate) fn finish(self) -> Vec<u8> {
        let mut tail = self.table;
        tail.extend_from_slice(&self.size.to_le_bytes());
        let checksum = self.blob.chunk(Space::Table, 0).checksum(&tail);
        tail.extend_from_slice(&checksum.to_le_bytes());
        tail.extend_from_slice(MAGIC);
        tail
    }
}

/// Where a packed blob's chunks are.
#[derive(Debug)]
pub(crate) struct Table {
    blob: BlobKey,
    pub(crate) size: u64,
    /// Where each chunk starts, and where the last one ends.
    offsets: Vec<u64>,
    checksums: Vec<u32>,
}

impl Table {
    /// The tail's length, given at least the footer of an object of `stored` bytes.
    pub(crate) fn tail_length(end: &[u8], stored: u64) -> Result<u64, &'static str> {
        let footer = end.last_chunk::<FOOTER>().ok_or("it is truncated")?;
        if footer[12..19] != MAGIC[..7] {
            return Err("it does not end with a footer, so it may be truncated");
        }
        if !footer.ends_with(MAGIC) {
            return Err("it is packed in a format that this aenv does not know");
        }
        let chunks = u64::from_le_bytes(field(footer, 0)).div_ceil(CHUNK_BYTES);
        let length = chunks * ENTRY as u64 + FOOTER as u64;
        if length <= stored { Ok(length) } else { Err("it is shorter than its table") }
    }

    pub(crate) fn parse(blob: BlobKey, tail: &[u8]) -> Result<Self, &'static str> {
        if Self::tail_length(tail, tail.len() as u64)? != tail.len() as u64 {
            return Err("its table has the wrong length");
        }
        let (covered, rest) = tail.split_at(tail.len() - 12);
        if blob.chunk(Space::Table, 0).checksum(covered).to_le_bytes() != rest[..4] {
            return Err("its table fails its checksum");
        }
        let (entries, size) = covered.split_at(covered.len() - 8);
        let size = u64::from_le_bytes(field(size, 0));
        let (mut offsets, mut checksums, mut offset) = (vec![0], Vec::new(), 0);
        for (index, entry) in (0..).zip(entries.chunks_exact(ENTRY)) {
            let length = u64::from(u32::from_le_bytes(field(entry, 0)));
            if length > chunk::length(index, size) as u64 {
                return Err("a chunk has an impossible length");
            }
            offset += length;
            offsets.push(offset);
            checksums.push(u32::from_le_bytes(field(entry, 4)));
        }
        Ok(Self { blob, size, offsets, checksums })
    }

    pub(crate) fn chunks(&self) -> u64 {
        self.checksums.len() as u64
    }

    /// Fails unless an object of `stored` bytes is as long as the one described.
    pub(crate) fn check_length(&self, stored: u64) -> Result<(), &'static str> {
        let data = self.span(&(0..self.chunks())).end;
        if data + self.chunks() * ENTRY as u64 + FOOTER as u64 == stored {
            return Ok(());
        }
        Err("it does not have its recorded length, so it may be truncated")
    }

    /// Where these chunks are in the object.
    pub(crate) fn span(&self, chunks: &Range<u64>) -> Range<u64> {
        self.offsets[in_memory(chunks.start)]..self.offsets[in_memory(chunks.end)]
    }

    pub(crate) fn is_zero(&self, index: u64) -> bool {
        self.span(&(index..index + 1)).is_empty()
    }

    pub(crate) fn is_intact(&self, index: u64, plain: &[u8]) -> bool {
        self.blob.chunk(Space::Data, index).checksum(plain) == self.checksums[in_memory(index)]
    }

    /// The plain bytes of each of `chunks`, given the bytes of their [span](Table::span).
    pub(crate) fn unpack(
        &self,
        chunks: Range<u64>,
        span: &[u8],
    ) -> impl Iterator<Item = Result<Vec<u8>, String>> {
        let start = self.span(&chunks).start;
        let mut zstd = Decompressor::default();
        chunks.map(move |index| {
            let at = self.span(&(index..index + 1));
            let stored = &span[in_memory(at.start - start)..in_memory(at.end - start)];
            let length = chunk::length(index, self.size);
            let plain = match stored.len() {
                0 => Some(vec![0; length]),
                whole if whole == length => Some(stored.to_vec()),
                _ => zstd.decompress(stored, length).ok().filter(|plain| plain.len() == length),
            };
            let intact = plain.filter(|plain| self.is_intact(index, plain));
            intact.ok_or_else(|| format!("chunk {index} fails its checksum"))
        })
    }
}

/// Packs a blob that is in memory.
pub fn pack(id: &BlobId, plain: &[u8]) -> io::Result<Vec<u8>> {
    let blob = BlobKey::of(id);
    let (mut packer, mut out) = (Packer::new(blob)?, Vec::new());
    for (index, bytes) in (0..).zip(plain.chunks(CHUNK)) {
        packer.add(bytes, blob.chunk(Space::Data, index).checksum(bytes), &mut out)?;
    }
    out.extend(packer.finish());
    Ok(out)
}

/// Hands `take` each plain chunk of an object that is in memory, or says what is wrong with it.
pub fn unpack(id: &BlobId, object: &[u8], mut take: impl FnMut(&[u8])) -> Result<(), String> {
    let tail = in_memory(Table::tail_length(object, object.len() as u64)?);
    let (data, tail) = object.split_at(object.len() - tail);
    let table = Table::parse(BlobKey::of(id), tail)?;
    table.check_length(object.len() as u64)?;
    table.unpack(0..table.chunks(), data).try_for_each(|plain| plain.map(|plain| take(&plain)))
}
