//! The checksummed form of a small blob: magic, length, CRC-32C, then the bytes.

use aenv_types::BlobId;

const MAGIC: &[u8; 8] = b"aenvblb1";
const HEADER: usize = 20;

/// The id is covered too, so that a blob under another's name is caught.
fn checksum(id: &BlobId, bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c_append(crc32c::crc32c(id.as_str().as_bytes()), bytes).to_le_bytes()
}

pub(crate) fn wrap(id: &BlobId, bytes: &[u8]) -> Vec<u8> {
    [MAGIC, &(bytes.len() as u64).to_le_bytes()[..], &checksum(id, bytes), bytes].concat()
}

pub(crate) fn unwrap(id: &BlobId, stored: &[u8]) -> Result<Vec<u8>, &'static str> {
    let (header, bytes) = stored.split_at_checked(HEADER).ok_or("it is shorter than its header")?;
    if &header[..8] != MAGIC {
        return Err("its magic is wrong");
    }
    if header[8..16] != (bytes.len() as u64).to_le_bytes() {
        return Err("it does not have its recorded length");
    }
    if header[16..] != checksum(id, bytes) {
        return Err("its checksum does not match");
    }
    Ok(bytes.to_vec())
}
