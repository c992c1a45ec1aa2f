//! Writing an LSMT.

use std::io::{self, Write};
use std::ops::Range;

use super::{
    ENTRY, FIRST_DATA, HEADER, IS_DATA, IS_HEADER, IS_SEALED, Identity, LENGTH_SHIFT, MAGIC,
    MAX_DISK_SIZE, MAX_LENGTH, PADDING, ZEROED, at,
};
use crate::sector::in_memory;
use crate::source::set_field;
use crate::{Extent, FileSector, SECTOR, Sector};

/// The index is padded to a multiple of this many entries.
const INDEX_UNIT: u64 = 256;
const STRUCT_SIZE: u32 = 390;

fn block(flags: u32, identity: &Identity, end: Sector) -> [u8; HEADER] {
    let mut block = [0; HEADER];
    set_field(&mut block, 0, MAGIC);
    set_field(&mut block, at::STRUCT_SIZE, &STRUCT_SIZE.to_le_bytes());
    set_field(&mut block, at::FLAGS, &flags.to_le_bytes());
    set_field(&mut block, at::VIRTUAL_SIZE, &end.offset().to_le_bytes());
    set_field(&mut block, at::UUID, &identity.uuid);
    set_field(&mut block, at::PARENT, &identity.parent);
    set_field(&mut block, at::VERSION, &[1, 1]);
    block
}

/// The header of a layer of a disk that ends at `end`.
pub(crate) fn header(identity: &Identity, end: Sector) -> [u8; HEADER] {
    block(IS_HEADER | IS_DATA | IS_SEALED, identity, end)
}

/// How many index entries these extents take, padding included.
pub(crate) fn stored_entries(extents: &[Extent]) -> u64 {
    let entries = extents.iter().map(|extent| (extent.end - extent.start).div_ceil(MAX_LENGTH));
    entries.sum::<u64>().next_multiple_of(INDEX_UNIT)
}

/// Everything from `index` to the end of the file.
pub(crate) fn index_and_trailer(
    identity: &Identity,
    end: Sector,
    extents: &[Extent],
    index: FileSector,
) -> Vec<u8> {
    let count = stored_entries(extents);
    let index_bytes = in_memory(count) * ENTRY;
    let mut bytes = Vec::with_capacity(index_bytes + HEADER);
    for extent in extents {
        let mut start = extent.start;
        while start < extent.end {
            let length = MAX_LENGTH.min(extent.end - start);
            // overlaybd checks a zeroed entry's mapped offset too, and refuses 0.
            let high =
                extent.data.map_or(FIRST_DATA.0 | ZEROED, |at| at.0 + (start - extent.start));
            let low = start.0 | length << LENGTH_SHIFT;
            bytes.extend_from_slice(&(u128::from(low) | u128::from(high) << 64).to_le_bytes());
            start = start + length;
        }
    }
    while bytes.len() < index_bytes {
        bytes.extend_from_slice(&u128::from(PADDING).to_le_bytes());
    }
    let mut trailer = block(IS_DATA | IS_SEALED, identity, end);
    set_field(&mut trailer, at::INDEX_OFFSET, &index.offset().to_le_bytes());
    set_field(&mut trailer, at::INDEX_COUNT, &count.to_le_bytes());
    bytes.extend_from_slice(&trailer);
    bytes
}

/// Writes a layer from front to back, given its extents in ascending order.
#[derive(Debug)]
pub struct LsmtWriter<W> {
    out: W,
    identity: Identity,
    end: Sector,
    extents: Vec<Extent>,
    next: FileSector,
}

impl<W: Write> LsmtWriter<W> {
    /// `size` is the disk's in bytes, and is rounded up to whole sectors.
    pub fn new(mut out: W, identity: Identity, size: u64) -> io::Result<Self> {
        if size > MAX_DISK_SIZE {
            return Err(invalid("a disk holds at most 64 TiB"));
        }
        let end = Sector(size.div_ceil(SECTOR));
        out.write_all(&header(&identity, end))?;
        Ok(Self { out, identity, end, extents: Vec::new(), next: FIRST_DATA })
    }

    /// Stores whole sectors.
    pub fn data(&mut self, start: Sector, bytes: &[u8]) -> io::Result<()> {
        let length = bytes.len() as u64;
        if !length.is_multiple_of(SECTOR) {
            return Err(invalid("a layer holds only whole sectors"));
        }
        self.add(Extent { start, end: start + length / SECTOR, data: Some(self.next) })?;
        self.next = self.next + length / SECTOR;
        self.out.write_all(bytes)
    }

    /// Hides what the layers below have in `range`.
    pub fn zero(&mut self, range: Range<Sector>) -> io::Result<()> {
        self.add(Extent { start: range.start, end: range.end, data: None })
    }

    fn add(&mut self, extent: Extent) -> io::Result<()> {
        let earliest = self.extents.last().map_or(Sector(0), |last| last.end);
        if extent.start < earliest || extent.range().is_empty() || extent.end > self.end {
            return Err(invalid("extents must be ascending, not empty, and within the disk"));
        }
        extent.append_to(&mut self.extents);
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<W> {
        let tail = index_and_trailer(&self.identity, self.end, &self.extents, self.next);
        self.out.write_all(&tail)?;
        Ok(self.out)
    }
}

fn invalid(text: &'static str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, text)
}
