//! Positions, counted in sectors. The disk and a layer's file are different spaces.

use std::ops::{Add, Range, Sub};

/// Bytes in a sector.
pub const SECTOR: u64 = 512;
/// Bytes in a page: the unit of alignment in a top, and of recording.
pub const PAGE: usize = 4096;
pub(crate) const PAGE_SECTORS: u64 = PAGE as u64 / SECTOR;

macro_rules! position {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub u64);

        impl $name {
            /// The offset of its first byte.
            pub fn offset(self) -> u64 {
                self.0 * SECTOR
            }
        }

        impl Add<u64> for $name {
            type Output = Self;

            fn add(self, sectors: u64) -> Self {
                Self(self.0 + sectors)
            }
        }

        impl Sub for $name {
            type Output = u64;

            fn sub(self, earlier: Self) -> u64 {
                self.0 - earlier.0
            }
        }
    };
}

position!(
    /// A sector of the virtual disk.
    Sector
);
position!(
    /// A sector of an LSMT file.
    FileSector
);

/// The sectors that hold any of these bytes.
pub(crate) fn covering(offset: u64, length: u64) -> Range<Sector> {
    Sector(offset / SECTOR)..Sector((offset + length).div_ceil(SECTOR))
}

/// A length or offset within something held in memory.
pub(crate) fn in_memory(count: u64) -> usize {
    usize::try_from(count).expect("what is in memory is smaller than the address space")
}

/// Where `sectors` meet a buffer of `length` bytes that starts at byte `offset` of the disk: the
/// part of the buffer, and how many bytes into `sectors` that part begins.
pub(crate) fn overlap(sectors: &Range<Sector>, offset: u64, length: usize) -> (Range<usize>, u64) {
    let start = sectors.start.offset().max(offset);
    let end = sectors.end.offset().min(offset + length as u64);
    (in_memory(start - offset)..in_memory(end - offset), start - sectors.start.offset())
}

/// Whether every byte is zero.
pub fn is_zero(bytes: &[u8]) -> bool {
    // Comparing slices is `memcmp`, which is quick even in an unoptimised build.
    static ZEROS: [u8; PAGE] = [0; PAGE];
    bytes.chunks(PAGE).all(|chunk| chunk == &ZEROS[..chunk.len()])
}
