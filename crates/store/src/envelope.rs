//! The checksummed form of a small blob: magic, length, CRC-32C, then the bytes.

use aenv_types::BlobId;

/// A kind of envelope, named by its magic.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Envelope(&'static [u8; 8]);

const HEADER: usize = 20;

/// The id is covered too, so that a blob under another's name is caught.
fn checksum(id: &BlobId, bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c_append(crc32c::crc32c(id.as_str().as_bytes()), bytes).to_le_bytes()
}

impl Envelope {
    pub(crate) const BYTES: Self = Self(b"aenvblb1");
    pub(crate) const LINK: Self = Self(b"aenvlnk1");
    pub(crate) const SUMS: Self = Self(b"aenvsum1");

    pub(crate) fn begins(self, stored: &[u8]) -> bool {
        stored.starts_with(self.0)
    }

    pub(crate) fn wrap(self, id: &BlobId, bytes: &[u8]) -> Vec<u8> {
        [self.0, &(bytes.len() as u64).to_le_bytes()[..], &checksum(id, bytes), bytes].concat()
    }

    pub(crate) fn open<'a>(self, id: &BlobId, stored: &'a [u8]) -> Result<&'a [u8], &'static str> {
        let (header, bytes) =
            stored.split_at_checked(HEADER).ok_or("it is shorter than its header")?;
        if !self.begins(header) {
            return Err("its magic is wrong");
        }
        if header[8..16] != (bytes.len() as u64).to_le_bytes() {
            return Err("it does not have its recorded length");
        }
        if header[16..] != checksum(id, bytes) {
            return Err("its checksum does not match");
        }
        Ok(bytes)
    }
}
