//! Writing a ZFile.

use std::fmt;
use std::io::{self, Seek, SeekFrom, Write};

use super::{
    BLOCK_CRC_SEED, Codec, HAS_CRCS, HEADER, HEADER_IS_FINAL, IS_DATA, IS_HEADER, IS_SEALED, MAGIC,
    at, crc, header_crc,
};
use crate::source::set_field;

const BLOCK_SIZE: u16 = 4096;
const STRUCT_SIZE: u32 = 96;
const ZSTD_LEVEL: i32 = 3;

/// Compresses what is written to it. The output is no ZFile until [`ZFileWriter::finish`].
pub struct ZFileWriter<W> {
    out: W,
    codec: Codec,
    zstd: Option<zstd::bulk::Compressor<'static>>,
    /// Where in `out` the header is.
    start: u64,
    /// The block being filled.
    pending: Vec<u8>,
    table: Vec<u8>,
    size: u64,
}

impl<W: Write + Seek> ZFileWriter<W> {
    pub fn new(mut out: W, codec: Codec) -> io::Result<Self> {
        let start = out.stream_position()?;
        out.write_all(&[0; HEADER])?;
        let zstd = (codec == Codec::Zstd).then(|| zstd::bulk::Compressor::new(ZSTD_LEVEL));
        let zstd = zstd.transpose()?;
        Ok(Self { out, codec, zstd, start, pending: Vec::new(), table: Vec::new(), size: 0 })
    }

    fn write_block(&mut self) -> io::Result<()> {
        let mut stored = match &mut self.zstd {
            Some(zstd) => zstd.compress(&self.pending)?,
            None => lz4_flex::block::compress(&self.pending),
        };
        stored.extend(crc(BLOCK_CRC_SEED, &stored));
        self.out.write_all(&stored)?;
        self.table.extend(u32::try_from(stored.len()).map_err(io::Error::other)?.to_le_bytes());
        self.size += self.pending.len() as u64;
        self.pending.clear();
        Ok(())
    }

    fn header(&self, flags: u8, table_offset: u64) -> [u8; HEADER] {
        let mut header = [0; HEADER];
        set_field(&mut header, 0, MAGIC);
        set_field(&mut header, at::STRUCT_SIZE, &STRUCT_SIZE.to_le_bytes());
        header[at::FLAGS] = flags | IS_DATA | HAS_CRCS;
        set_field(&mut header, at::TABLE_OFFSET, &table_offset.to_le_bytes());
        set_field(&mut header, at::TABLE_COUNT, &(self.table.len() as u64 / 4).to_le_bytes());
        set_field(&mut header, at::SIZE, &self.size.to_le_bytes());
        set_field(&mut header, at::TABLE_CRC, &crc(0, &self.table));
        set_field(&mut header, at::BLOCK_SIZE, &u32::from(BLOCK_SIZE).to_le_bytes());
        header[at::CODEC] = self.codec as u8;
        header[at::HAS_BLOCK_CRCS] = 1;
        let checksum = header_crc(header);
        set_field(&mut header, at::CRC, &checksum);
        header
    }

    /// Returns the output, positioned at the ZFile's end.
    pub fn finish(mut self) -> io::Result<W> {
        if !self.pending.is_empty() {
            self.write_block()?;
        }
        let table_offset = self.out.stream_position()? - self.start;
        let header = self.header(IS_HEADER | HEADER_IS_FINAL, table_offset);
        let trailer = self.header(IS_SEALED, table_offset);
        self.out.write_all(&self.table)?;
        self.out.write_all(&trailer)?;
        let end = self.out.stream_position()?;
        self.out.seek(SeekFrom::Start(self.start))?;
        self.out.write_all(&header)?;
        self.out.seek(SeekFrom::Start(end))?;
        Ok(self.out)
    }
}

impl<W: Write + Seek> Write for ZFileWriter<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.pending.len() == BLOCK_SIZE.into() {
            self.write_block()?;
        }
        let taken = bytes.len().min(usize::from(BLOCK_SIZE) - self.pending.len());
        self.pending.extend_from_slice(&bytes[..taken]);
        Ok(taken)
    }

    /// Only the last block may be short, so the one being filled stays behind.
    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

impl<W> fmt::Debug for ZFileWriter<W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ZFileWriter").field("codec", &self.codec).finish_non_exhaustive()
    }
}
