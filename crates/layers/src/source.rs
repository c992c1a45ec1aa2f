//! Bytes that can be read by position.

use std::io;

use crate::sector::in_memory;

/// Immutable bytes, readable from several threads at once.
pub trait ReadAt: Send + Sync {
    fn size(&self) -> u64;

    /// Fills all of `buffer`, or fails.
    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()>;

    /// The memory taken by what it keeps in order to find its bytes.
    fn table_bytes(&self) -> usize {
        0
    }
}

impl ReadAt for Vec<u8> {
    fn size(&self) -> u64 {
        self.len() as u64
    }

    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        check_bounds(offset, buffer.len() as u64, self.size())?;
        buffer.copy_from_slice(&self[in_memory(offset)..][..buffer.len()]);
        Ok(())
    }
}

/// A part of another source, which must hold all of it.
pub(crate) struct Window {
    pub(crate) source: Box<dyn ReadAt>,
    pub(crate) start: u64,
    pub(crate) size: u64,
}

impl ReadAt for Window {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        check_bounds(offset, buffer.len() as u64, self.size)?;
        self.source.read_exact_at(buffer, self.start + offset)
    }
}

pub(crate) fn check_bounds(offset: u64, length: u64, size: u64) -> io::Result<()> {
    if offset.checked_add(length).is_some_and(|end| end <= size) {
        return Ok(());
    }
    let text = format!("{length} bytes at {offset} pass the end at {size}");
    Err(io::Error::new(io::ErrorKind::UnexpectedEof, text))
}

pub(crate) fn read_array<const N: usize>(source: &dyn ReadAt, offset: u64) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    source.read_exact_at(&mut bytes, offset)?;
    Ok(bytes)
}

pub(crate) fn starts_with(source: &dyn ReadAt, magic: &[u8; 24]) -> io::Result<bool> {
    Ok(source.size() >= magic.len() as u64 && &read_array(source, 0)? == magic)
}

/// The field of `N` bytes at `at` in a header.
pub(crate) fn field<const N: usize>(header: &[u8], at: usize) -> [u8; N] {
    let mut bytes = [0; N];
    bytes.copy_from_slice(&header[at..at + N]);
    bytes
}

pub(crate) fn set_field(header: &mut [u8], at: usize, bytes: &[u8]) {
    header[at..at + bytes.len()].copy_from_slice(bytes);
}
