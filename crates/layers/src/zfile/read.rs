//! Reading and checking a ZFile.

use std::{fmt, io};

use super::{
    BLOCK_CRC_SEED, Codec, HAS_CRCS, HEADER, HEADER_IS_FINAL, IS_DATA, IS_HEADER, IS_SEALED, MAGIC,
    TABLE_IS_COMPRESSED, at, crc, header_crc,
};
use crate::sector::in_memory;
use crate::source::{check_bounds, field, read_array};
use crate::{FormatError, ReadAt};

const MAX_BLOCK_SIZE: u32 = 1 << 16;
/// How many blocks are fetched by one read of the source.
const BATCH_BLOCKS: usize = 256;

/// The uncompressed contents of a ZFile.
pub struct ZFile {
    source: Box<dyn ReadAt>,
    codec: Codec,
    block_size: u64,
    has_block_crcs: bool,
    size: u64,
    /// Where each block starts, and where the last one ends.
    offsets: Vec<u64>,
}

impl ZFile {
    pub fn open(source: Box<dyn ReadAt>) -> Result<Self, FormatError> {
        let header = read_final_header(&*source)?;
        let codec = match header[at::CODEC] {
            1 => Codec::Lz4,
            2 => Codec::Zstd,
            _ => return Err(FormatError::ZFile("the algorithm is neither LZ4 nor zstd")),
        };
        if header[at::USES_DICTIONARY] != 0 || field(&header, at::DICTIONARY_SIZE) != [0; 4] {
            return Err(FormatError::ZFile("dictionaries are not supported"));
        }
        if header[at::FLAGS] & TABLE_IS_COMPRESSED != 0 {
            return Err(FormatError::ZFile("compressed jump tables are not supported"));
        }
        let block_size = u32::from_le_bytes(field(&header, at::BLOCK_SIZE));
        if !block_size.is_power_of_two() || block_size > MAX_BLOCK_SIZE {
            return Err(FormatError::ZFile("the block size is not a power of two up to 65,536"));
        }
        let mut zfile = Self {
            source,
            codec,
            block_size: block_size.into(),
            has_block_crcs: header[at::HAS_BLOCK_CRCS] != 0,
            size: u64::from_le_bytes(field(&header, at::SIZE)),
            offsets: Vec::new(),
        };
        zfile.offsets = zfile.read_table(&header)?;
        Ok(zfile)
    }

    fn read_table(&self, header: &[u8]) -> Result<Vec<u64>, FormatError> {
        let start = u64::from_le_bytes(field(header, at::TABLE_OFFSET));
        let count = u64::from_le_bytes(field(header, at::TABLE_COUNT));
        let end = count.checked_mul(4).and_then(|bytes| bytes.checked_add(start));
        if end.is_none_or(|end| end > self.source.size() - HEADER as u64) {
            return Err(FormatError::ZFile("the jump table does not end before the trailer"));
        }
        if count != self.size.div_ceil(self.block_size) {
            return Err(FormatError::ZFile("the jump table does not match the length"));
        }
        let mut table = vec![0; in_memory(count * 4)];
        self.source.read_exact_at(&mut table, start)?;
        if header[at::FLAGS] & HAS_CRCS != 0 && crc(0, &table) != field(header, at::TABLE_CRC) {
            return Err(FormatError::ZFile("the jump table fails its CRC"));
        }

        let crc_bytes = if self.has_block_crcs { 4 } else { 0 };
        let longest = self.codec.worst_case(in_memory(self.block_size)) as u64 + crc_bytes;
        let mut offsets = Vec::with_capacity(table.len() / 4 + 1);
        let mut offset = HEADER as u64;
        offsets.push(offset);
        for entry in table.chunks_exact(4) {
            let length = u64::from(u32::from_le_bytes(field(entry, 0)));
            if length <= crc_bytes || length > longest {
                return Err(FormatError::ZFile("a block has an impossible length"));
            }
            offset = offset.saturating_add(length);
            offsets.push(offset);
        }
        if offset != start {
            return Err(FormatError::ZFile("the blocks do not end at the jump table"));
        }
        Ok(offsets)
    }

    /// Fills exactly `plain` from one stored block.
    fn decode(
        &self,
        zstd: Option<&mut zstd::bulk::Decompressor>,
        mut stored: &[u8],
        plain: &mut [u8],
    ) -> Result<(), &'static str> {
        if self.has_block_crcs {
            let (compressed, expected) = stored.split_at(stored.len() - 4);
            if crc(BLOCK_CRC_SEED, compressed) != expected {
                return Err("fails its CRC");
            }
            stored = compressed;
        }
        let decoded = match zstd {
            Some(zstd) => zstd.decompress_to_buffer(stored, plain).ok(),
            None => lz4_flex::block::decompress_into(stored, plain).ok(),
        };
        if decoded == Some(plain.len()) { Ok(()) } else { Err("does not decode to its length") }
    }
}

/// Checks both ends, and returns the one that has the final values.
fn read_final_header(source: &dyn ReadAt) -> Result<[u8; HEADER], FormatError> {
    if source.size() < 2 * HEADER as u64 {
        return Err(FormatError::ZFile("it is too short for a header and a trailer"));
    }
    let header: [u8; HEADER] = read_array(source, 0)?;
    let trailer: [u8; HEADER] = read_array(source, source.size() - HEADER as u64)?;
    if !header.starts_with(MAGIC) || header[at::FLAGS] & IS_HEADER == 0 {
        return Err(FormatError::ZFile("it does not start with a header"));
    }
    let role = trailer[at::FLAGS] & (IS_HEADER | IS_DATA | IS_SEALED);
    if !trailer.starts_with(MAGIC) || role != IS_DATA | IS_SEALED {
        return Err(FormatError::ZFile("it does not end with a sealed trailer"));
    }
    for end in [header, trailer] {
        if end[at::FLAGS] & HAS_CRCS != 0 && header_crc(end) != field(&end, at::CRC) {
            return Err(FormatError::ZFile("the header or the trailer fails its CRC"));
        }
    }
    Ok(if header[at::FLAGS] & HEADER_IS_FINAL != 0 { header } else { trailer })
}

impl ReadAt for ZFile {
    fn size(&self) -> u64 {
        self.size
    }

    fn table_bytes(&self) -> usize {
        size_of_val(&self.offsets[..])
    }

    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        check_bounds(offset, buffer.len() as u64, self.size)?;
        let end = offset + buffer.len() as u64;
        let blocks = in_memory(offset / self.block_size)..in_memory(end.div_ceil(self.block_size));
        let mut zstd =
            (self.codec == Codec::Zstd).then(zstd::bulk::Decompressor::new).transpose()?;
        let mut plain = vec![0; in_memory(self.block_size)];
        for first in blocks.clone().step_by(BATCH_BLOCKS) {
            let last = blocks.end.min(first + BATCH_BLOCKS);
            let stored_at = |block: usize| in_memory(self.offsets[block] - self.offsets[first]);
            let mut batch = vec![0; stored_at(last)];
            self.source.read_exact_at(&mut batch, self.offsets[first])?;
            for block in first..last {
                let start = block as u64 * self.block_size;
                let plain = &mut plain[..in_memory(self.block_size.min(self.size - start))];
                let stored = &batch[stored_at(block)..stored_at(block + 1)];
                self.decode(zstd.as_mut(), stored, plain).map_err(|fault| {
                    let text = format!("ZFile block {block} {fault}");
                    io::Error::new(io::ErrorKind::InvalidData, text)
                })?;
                let (from, to) = (start.max(offset), end.min(start + plain.len() as u64));
                buffer[in_memory(from - offset)..in_memory(to - offset)]
                    .copy_from_slice(&plain[in_memory(from - start)..in_memory(to - start)]);
            }
        }
        Ok(())
    }
}

impl fmt::Debug for ZFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ZFile").field("codec", &self.codec).field("size", &self.size).finish()
    }
}
