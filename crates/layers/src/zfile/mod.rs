//! ZFile: a header, blocks compressed one by one, a table of their lengths, and a trailer.

mod read;
mod write;

pub use read::ZFile;
pub use write::ZFileWriter;

use crate::source::set_field;

pub(crate) const MAGIC: &[u8; 24] = b"ZFile\x00\x01\x00tuji.yyf@Alibaba";
/// Bytes in the header, and in the trailer.
const HEADER: usize = 512;

/// Offsets of the fields in the header and the trailer.
mod at {
    pub const STRUCT_SIZE: usize = 24;
    pub const CRC: usize = 28;
    pub const FLAGS: usize = 32;
    pub const TABLE_OFFSET: usize = 40;
    pub const TABLE_COUNT: usize = 48;
    pub const SIZE: usize = 56;
    pub const TABLE_CRC: usize = 64;
    pub const BLOCK_SIZE: usize = 72;
    pub const CODEC: usize = 76;
    pub const USES_DICTIONARY: usize = 78;
    pub const DICTIONARY_SIZE: usize = 84;
    pub const HAS_BLOCK_CRCS: usize = 88;
}

// Every flag is in the field's first byte. Old writers left the rest uninitialised.
const IS_HEADER: u8 = 1;
const IS_DATA: u8 = 1 << 1;
const IS_SEALED: u8 = 1 << 2;
const HEADER_IS_FINAL: u8 = 1 << 3;
const HAS_CRCS: u8 = 1 << 4;
const TABLE_IS_COMPRESSED: u8 = 1 << 5;

const BLOCK_CRC_SEED: u32 = 100_007;

/// How a ZFile's blocks are compressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codec {
    Lz4 = 1,
    Zstd = 2,
}

impl Codec {
    /// The most that `length` bytes can grow to.
    fn worst_case(self, length: usize) -> usize {
        match self {
            Self::Lz4 => length + length / 255 + 16,
            Self::Zstd => zstd::zstd_safe::compress_bound(length),
        }
    }
}

/// CRC-32C without the usual inversions.
fn crc(seed: u32, bytes: &[u8]) -> [u8; 4] {
    (!crc32c::crc32c_append(!seed, bytes)).to_le_bytes()
}

fn header_crc(mut header: [u8; HEADER]) -> [u8; 4] {
    set_field(&mut header, at::CRC, &[0; 4]);
    crc(0, &header)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_crc_has_overlaybds_check_values() {
        assert_eq!(crc(BLOCK_CRC_SEED, b"123456789"), 0x3C9B_D4E0_u32.to_le_bytes());
        assert_eq!(crc(0, b"123456789"), 0x58E3_FA20_u32.to_le_bytes());
    }
}
