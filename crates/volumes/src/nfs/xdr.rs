//! XDR (RFC 4506). Reading borrows from the message, so a claimed length allocates nothing.

use rustix::io::Errno;

use super::Result;

/// Stands for a message that cannot be read. No filesystem gives it.
pub const GARBAGE: Errno = Errno::PROTO;

pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    fn fixed<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (bytes, rest) = self.0.split_first_chunk().ok_or(GARBAGE)?;
        self.0 = rest;
        Ok(*bytes)
    }

    pub fn u32(&mut self) -> Result<u32> {
        self.fixed().map(u32::from_be_bytes)
    }

    pub fn u64(&mut self) -> Result<u64> {
        self.fixed().map(u64::from_be_bytes)
    }

    pub fn bytes(&mut self) -> Result<&'a [u8]> {
        let length = self.u32()? as usize;
        let (padded, rest) = self.0.split_at_checked(length.next_multiple_of(4)).ok_or(GARBAGE)?;
        self.0 = rest;
        Ok(&padded[..length])
    }

    pub fn optional<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<Option<T>> {
        (self.u32()? != 0).then(|| read(self)).transpose()
    }
}

#[derive(Default)]
pub struct Writer(pub Vec<u8>);

impl Writer {
    /// Appends bytes that are already a whole number of words.
    pub fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend_from_slice(bytes);
        self
    }

    pub fn u32(&mut self, value: u32) -> &mut Self {
        self.raw(&value.to_be_bytes())
    }

    pub fn u64(&mut self, value: u64) -> &mut Self {
        self.raw(&value.to_be_bytes())
    }

    pub fn bool(&mut self, value: bool) -> &mut Self {
        self.u32(value.into())
    }

    pub fn length(&mut self, length: usize) -> &mut Self {
        self.u32(u32::try_from(length).expect("no message comes near 4 GiB"))
    }

    pub fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        let padding = bytes.len().next_multiple_of(4) - bytes.len();
        self.length(bytes.len()).raw(bytes).raw(&[0; 3][..padding])
    }
}
