//! The tar around a layer. Only its first member counts.

use std::io::{self, Seek, SeekFrom, Write};

use tar::{EntryType, Header, PaxExtensions};

use crate::sector::in_memory;
use crate::source::{Window, read_array};
use crate::{FormatError, ReadAt};

const BLOCK: u64 = 512;
/// Where the member starts after a PAX header, whose records overlaybd takes to fill one block.
const AFTER_PAX: u64 = 3 * BLOCK;
/// The name that the snapshotter looks for.
const MEMBER: &str = "overlaybd.commit";
/// What the size field's eleven octal digits cannot hold.
const USTAR_SIZE_LIMIT: u64 = 1 << 33;

/// The first member if `source` is a tar, or else `source` itself.
pub(crate) fn unwrap(source: Box<dyn ReadAt>) -> Result<Box<dyn ReadAt>, FormatError> {
    let Some(first) = read_header(&*source, 0)? else { return Ok(source) };
    let (start, member, pax_size) = if first.entry_type() == EntryType::XHeader {
        let member = read_header(&*source, AFTER_PAX - BLOCK)?
            .ok_or(FormatError::Tar("no member follows one block of PAX records"))?;
        (AFTER_PAX, member, read_pax_size(&*source, size_field(&first)?)?)
    } else {
        (BLOCK, first, None)
    };
    if !member.entry_type().is_file() {
        return Err(FormatError::Tar("the first member is not a file"));
    }
    let size = pax_size.map_or_else(|| size_field(&member), Ok)?;
    if size > source.size() - start {
        return Err(FormatError::Tar("the member is longer than the blob"));
    }
    Ok(Box::new(Window { source, start, size }))
}

/// Returns `None` unless there is a ustar header with the right checksum.
fn read_header(source: &dyn ReadAt, offset: u64) -> io::Result<Option<Header>> {
    if source.size() < offset + BLOCK {
        return Ok(None);
    }
    let bytes: [u8; 512] = read_array(source, offset)?;
    let header = Header::from_byte_slice(&bytes);
    let mut summed = header.clone();
    summed.set_cksum();
    let valid = bytes[257..].starts_with(b"ustar")
        && bytes[263..].starts_with(b"00")
        && header.cksum().ok() == summed.cksum().ok();
    Ok(valid.then(|| header.clone()))
}

fn size_field(header: &Header) -> Result<u64, FormatError> {
    header.entry_size().map_err(|_| FormatError::Tar("a size is not a number"))
}

fn read_pax_size(source: &dyn ReadAt, length: u64) -> Result<Option<u64>, FormatError> {
    if length > BLOCK {
        return Err(FormatError::Tar("the PAX records take more than one block"));
    }
    let records: [u8; 512] = read_array(source, BLOCK)?;
    let mut size = None;
    for record in PaxExtensions::new(&records[..in_memory(length)]) {
        let record = record.map_err(|_| FormatError::Tar("a PAX record is malformed"))?;
        if record.key_bytes() == b"size" {
            let value = record.value().ok().and_then(|text| text.parse().ok());
            size = Some(value.ok_or(FormatError::Tar("the PAX size is not a number"))?);
        }
    }
    Ok(size)
}

/// Writes a tar whose one member is what `member` writes.
///
/// It always has a PAX header: whether the size needs one is known only afterwards.
pub(crate) fn wrap<W: Write + Seek, E: From<io::Error>>(
    out: &mut W,
    member: impl FnOnce(&mut W) -> Result<(), E>,
) -> Result<(), E> {
    let start = out.stream_position()?;
    out.write_all(&vec![0; in_memory(AFTER_PAX)])?;
    member(out)?;
    let size = out.stream_position()? - start - AFTER_PAX;
    out.write_all(&vec![0; in_memory(size.next_multiple_of(BLOCK) - size + 2 * BLOCK)])?;
    let end = out.stream_position()?;

    // A record starts with its own length, which here always has two digits.
    let record = format!(" size={size}\n");
    let record = format!("{}{record}", record.len() + 2);
    let ustar_size = if size < USTAR_SIZE_LIMIT { size } else { 0 };
    out.seek(SeekFrom::Start(start))?;
    out.write_all(header("overlaybd.pax", EntryType::XHeader, record.len() as u64)?.as_bytes())?;
    out.write_all(record.as_bytes())?;
    out.seek(SeekFrom::Start(start + AFTER_PAX - BLOCK))?;
    out.write_all(header(MEMBER, EntryType::Regular, ustar_size)?.as_bytes())?;
    out.seek(SeekFrom::Start(end))?;
    Ok(())
}

fn header(name: &str, kind: EntryType, size: u64) -> io::Result<Header> {
    let mut header = Header::new_ustar();
    header.set_path(name)?;
    header.set_entry_type(kind);
    header.set_mode(0o644);
    header.set_uid(0);
    header.set_gid(0);
    header.set_size(size);
    header.set_cksum();
    Ok(header)
}
