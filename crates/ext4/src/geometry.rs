//! What the superblock says of where things are.

use std::io;

use crate::{check, number, small};

const MAGIC: u64 = 0xef53;
const NEEDS_RECOVERY: u64 = 0x4;
const META_GROUPS: u64 = 0x10;
const WIDE: u64 = 0x80;
/// The incompatible features that change nothing here, or that are handled: file types, extents,
/// multiple mount protection, flexible groups, attributes in inodes, a checksum seed and large
/// directories. Inline data, encryption and case folding are among the rest.
const KNOWN: u64 =
    NEEDS_RECOVERY | META_GROUPS | WIDE | 0x2 | 0x40 | 0x100 | 0x200 | 0x400 | 0x6000;
const SPARSE_SUPERBLOCKS: u64 = 0x1;
/// Enough for a disk of 16 TiB, with room to spare.
const MOST_GROUPS: u64 = 1 << 21;

#[derive(Debug)]
pub(crate) struct Geometry {
    pub block_bytes: u64,
    pub blocks: u64,
    pub inode_bytes: u64,
    pub inodes_per_group: u64,
    /// The inode of the journal, if that has transactions which the disk lacks.
    pub unrecovered_journal: Option<u32>,
    first_block: u64,
    blocks_per_group: u64,
    descriptor_bytes: u64,
    /// From this block of descriptors on, each lies in the first group that it describes.
    first_scattered: u64,
    has_sparse_superblocks: bool,
}

impl Geometry {
    pub fn read(
        disk: impl Fn(&mut [u8], u64) -> io::Result<()>,
        disk_bytes: u64,
    ) -> io::Result<Self> {
        let mut bytes = [0; 1024];
        disk(&mut bytes, 1024)?;
        let (short, word) = (|at| number::<2>(&bytes, at), |at| number::<4>(&bytes, at));
        check(short(0x38) == MAGIC, "it is not ext4")?;
        let has = |feature| word(0x60) & feature != 0;
        check(!has(!KNOWN), "it has a feature that only a real kernel knows")?;
        check(word(0x18) <= 2, "its blocks are larger than a page")?;
        let this = Self {
            block_bytes: 1024 << word(0x18),
            blocks: word(0x4) | if has(WIDE) { word(0x150) << 32 } else { 0 },
            inode_bytes: if word(0x4c) == 0 { 128 } else { short(0x58) },
            inodes_per_group: word(0x28),
            unrecovered_journal: has(NEEDS_RECOVERY).then(|| small(word(0xe0))),
            first_block: word(0x14),
            blocks_per_group: word(0x20),
            descriptor_bytes: if has(WIDE) { short(0xfe) } else { 32 },
            first_scattered: if has(META_GROUPS) { word(0x104) } else { u64::MAX },
            has_sparse_superblocks: word(0x64) & SPARSE_SUPERBLOCKS != 0,
        };
        let is_sound = (128..=this.block_bytes).contains(&this.inode_bytes)
            && (32..=this.block_bytes).contains(&this.descriptor_bytes)
            && this.inodes_per_group > 0
            && this.blocks_per_group > 0
            && this.first_block < this.blocks
            && this.blocks <= disk_bytes / this.block_bytes
            && this.groups() <= MOST_GROUPS;
        check(is_sound, "its superblock is damaged").map(|()| this)
    }

    pub fn groups(&self) -> u64 {
        (self.blocks - self.first_block).div_ceil(self.blocks_per_group)
    }

    /// The offset and the length of a group's descriptor.
    pub fn descriptor(&self, group: u64) -> (u64, u64) {
        let per_block = self.block_bytes / self.descriptor_bytes;
        let (index, first_group) = (group / per_block, group - group % per_block);
        let block = if index < self.first_scattered || index == 0 {
            1024 / self.block_bytes + 1 + index
        } else {
            let start = self.first_block + first_group * self.blocks_per_group;
            start + u64::from(self.has_superblock(first_group))
        };
        let offset = block * self.block_bytes + group % per_block * self.descriptor_bytes;
        (offset, self.descriptor_bytes)
    }

    /// Whether a group other than the first begins with a copy of the superblock.
    fn has_superblock(&self, group: u64) -> bool {
        !self.has_sparse_superblocks
            || [3_u64, 5, 7].iter().any(|base| base.pow(group.ilog(*base)) == group)
    }
}
