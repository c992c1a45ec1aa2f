//! Reading and checking an LSMT's index.

use super::{
    ENTRY, FIRST_DATA, HEADER, IS_DATA, IS_HEADER, IS_SEALED, LENGTH_SHIFT, MAGIC, MAX_DISK_SIZE,
    PADDING, ZEROED, at,
};
use crate::sector::in_memory;
use crate::source::{field, read_array};
use crate::{Extent, FileSector, FormatError, ReadAt, SECTOR, Sector};

/// The index is read in pieces, as under a ZFile its claimed length costs a forger nothing.
const BATCH_ENTRIES: u64 = 1 << 14;

/// The virtual size in bytes, and the extents in ascending order.
pub(crate) fn read(source: &dyn ReadAt) -> Result<(u64, Vec<Extent>), FormatError> {
    let (trailer, trailer_offset) = read_trailer(source)?;
    let number = |at| u64::from_le_bytes(field(&trailer, at));
    let (index, count) = (number(at::INDEX_OFFSET), number(at::INDEX_COUNT));
    let size = number(at::VIRTUAL_SIZE);
    if size > MAX_DISK_SIZE {
        return Err(FormatError::Lsmt("the virtual size is over 64 TiB"));
    }
    let index_end = count.checked_mul(ENTRY as u64).and_then(|bytes| bytes.checked_add(index));
    if index < FIRST_DATA.offset() || index_end.is_none_or(|end| end > trailer_offset) {
        return Err(FormatError::Lsmt("the index is not between the header and the trailer"));
    }

    let (disk_end, data_end) = (Sector(size / SECTOR), FileSector(index / SECTOR));
    let mut extents = Vec::new();
    for first in (0..count).step_by(in_memory(BATCH_ENTRIES)) {
        let mut batch = vec![0; in_memory(BATCH_ENTRIES.min(count - first)) * ENTRY];
        source.read_exact_at(&mut batch, index + first * ENTRY as u64)?;
        for (entry, bytes) in (first..).zip(batch.chunks_exact(ENTRY)) {
            let Some(extent) = decode(bytes) else { continue };
            check(&extent, extents.last(), disk_end, data_end)
                .map_err(|fault| FormatError::Entry { entry, fault })?;
            extent.append_to(&mut extents);
        }
    }
    extents.shrink_to_fit();
    Ok((size, extents))
}

fn read_trailer(source: &dyn ReadAt) -> Result<([u8; HEADER], u64), FormatError> {
    if source.size() < 2 * HEADER as u64 {
        return Err(FormatError::Lsmt("it is too short for a header and a trailer"));
    }
    let flags = |block: &[u8]| u32::from_le_bytes(field(block, at::FLAGS));
    let header: [u8; at::INDEX_OFFSET] = read_array(source, 0)?;
    if !header.starts_with(MAGIC) || flags(&header) & IS_HEADER == 0 {
        return Err(FormatError::Lsmt("it does not start with a header"));
    }
    let offset = source.size() - HEADER as u64;
    let trailer: [u8; HEADER] = read_array(source, offset)?;
    if !trailer.starts_with(MAGIC) {
        return Err(FormatError::Lsmt("it does not end with a trailer, so it may be truncated"));
    }
    if flags(&trailer) & (IS_HEADER | IS_DATA | IS_SEALED) != IS_DATA | IS_SEALED {
        return Err(FormatError::Lsmt("the trailer is not that of a sealed data file"));
    }
    Ok((trailer, offset))
}

/// Decodes an index entry, or returns `None` for padding.
fn decode(entry: &[u8]) -> Option<Extent> {
    let (low, high) = (u64::from_le_bytes(field(entry, 0)), u64::from_le_bytes(field(entry, 8)));
    let start = Sector(low & PADDING);
    let data = (high & ZEROED == 0).then_some(FileSector(high & (ZEROED - 1)));
    (start.0 != PADDING).then_some(Extent { start, end: start + (low >> LENGTH_SHIFT), data })
}

fn check(
    extent: &Extent,
    previous: Option<&Extent>,
    disk_end: Sector,
    data_end: FileSector,
) -> Result<(), &'static str> {
    let length = extent.end - extent.start;
    if length == 0 {
        Err("is empty")
    } else if previous.is_some_and(|previous| previous.end > extent.start) {
        Err("is out of order or overlaps the one before")
    } else if extent.end > disk_end {
        Err("passes the end of the disk")
    } else if extent.data.is_some_and(|at| at < FIRST_DATA || at + length > data_end) {
        Err("points outside the data")
    } else {
        Ok(())
    }
}
