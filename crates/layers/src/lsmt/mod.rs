//! LSMT: a header, data, an index of extents, and a trailer.

mod read;
mod write;

pub(crate) use read::read;
pub use write::LsmtWriter;
pub(crate) use write::{header, index_and_trailer, stored_entries};

use crate::FileSector;

/// The largest virtual disk, in bytes. The format itself allows 512 PiB.
pub const MAX_DISK_SIZE: u64 = 1 << 46;

pub(crate) const MAGIC: &[u8; 24] =
    b"LSMT\x00\x01\x02\x00\x65\x7e\x63\xd2\x94\x44\x08\x4c\xa2\xd2\xc8\xec\x4f\xcf\xae\x8a";
/// Bytes in the header, and in the trailer.
const HEADER: usize = 4096;
pub(crate) const FIRST_DATA: FileSector = FileSector(8);

/// Offsets of the fields in the header and the trailer.
mod at {
    pub const STRUCT_SIZE: usize = 24;
    pub const FLAGS: usize = 28;
    pub const INDEX_OFFSET: usize = 32;
    pub const INDEX_COUNT: usize = 40;
    pub const VIRTUAL_SIZE: usize = 48;
    pub const UUID: usize = 56;
    pub const PARENT: usize = 93;
    pub const VERSION: usize = 132;
}

const IS_HEADER: u32 = 1;
const IS_DATA: u32 = 1 << 1;
const IS_SEALED: u32 = 1 << 2;

/// Bytes in an index entry: a little-endian `u128` of the bit fields below.
const ENTRY: usize = 16;
const LENGTH_SHIFT: u32 = 50;
const MAX_LENGTH: u64 = (1 << 14) - 1;
/// The mask of the disk offset, and the offset that marks an entry as padding.
const PADDING: u64 = (1 << LENGTH_SHIFT) - 1;
/// In the high half, above the mapped offset.
const ZEROED: u64 = 1 << 55;

/// The UUIDs in a layer's header. Other programs may check them; reading here ignores them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    uuid: [u8; 36],
    parent: [u8; 36],
}

impl Identity {
    const NIL: &str = "00000000-0000-0000-0000-000000000000";

    /// Returns `None` unless each text is a UUID with hyphens.
    pub fn new(uuid: &str, parent: Option<&str>) -> Option<Self> {
        Some(Self { uuid: Self::parse(uuid)?, parent: Self::parse(parent.unwrap_or(Self::NIL))? })
    }

    fn parse(text: &str) -> Option<[u8; 36]> {
        let bytes: [u8; 36] = text.as_bytes().try_into().ok()?;
        let valid = bytes.iter().zip(Self::NIL.bytes()).all(|(&byte, nil)| match nil {
            b'-' => byte == b'-',
            _ => byte.is_ascii_hexdigit(),
        });
        valid.then_some(bytes)
    }
}
