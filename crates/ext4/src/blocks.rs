//! From a block of a file to its place on the disk.

use std::io;

use crate::{Filesystem, Inode, check, length, number};

const EXTENT_MAGIC: u64 = 0xf30a;
const MOST_DEPTH: u64 = 5;
/// An extent's length has this added to it while its blocks are reserved and still read as zeros.
const UNWRITTEN: u64 = 1 << 15;
const FILE_BLOCKS: u64 = 1 << 32;
const DIRECT_BLOCKS: u64 = 12;

/// Consecutive blocks of a file. There is at least one.
pub(crate) struct Run {
    /// Absent for a hole.
    pub start: Option<u64>,
    pub blocks: u64,
}

impl Filesystem {
    /// The run that begins at the file's block `wanted`.
    pub(crate) fn run(&self, inode: &Inode, wanted: u64) -> io::Result<Run> {
        check(wanted < FILE_BLOCKS, "a file is too large")?;
        if inode.uses_extents {
            self.in_extents(inode, wanted)
        } else {
            self.in_lists(inode, wanted)
        }
    }

    fn in_extents(&self, inode: &Inode, wanted: u64) -> io::Result<Run> {
        // `end` is the first block that a later entry of any level maps.
        let (mut node, mut above, mut end) = (inode.map.to_vec(), MOST_DEPTH + 1, FILE_BLOCKS);
        loop {
            let (count, depth) = (length(number::<2>(&node, 2)), number::<2>(&node, 6));
            check(
                number::<2>(&node, 0) == EXTENT_MAGIC && depth < above,
                "an extent tree is damaged",
            )?;
            let mut found = None;
            for entry in node.chunks_exact(12).skip(1).take(count) {
                match number::<4>(entry, 0) {
                    first if first <= wanted => found = Some((entry, wanted - first)),
                    first => end = end.min(first),
                }
            }
            let hole = Run { start: None, blocks: end - wanted };
            let Some((entry, skip)) = found else { return Ok(hole) };
            if depth > 0 {
                let child = number::<4>(entry, 4) | number::<2>(entry, 8) << 32;
                (node, above) = (self.read_block(child)?, depth);
                continue;
            }
            let (blocks, start) =
                (number::<2>(entry, 4), number::<2>(entry, 6) << 32 | number::<4>(entry, 8));
            if blocks > UNWRITTEN || skip >= blocks {
                return Ok(hole);
            }
            return Ok(Run { start: Some(start + skip), blocks: blocks - skip });
        }
    }

    /// ext2 and ext3 list twelve blocks, and then lists of one, two and three levels.
    fn in_lists(&self, inode: &Inode, wanted: u64) -> io::Result<Run> {
        let per_block = self.geometry.block_bytes / 4;
        let (mut slot, mut rest, mut span) = (wanted, 0, 1);
        if wanted >= DIRECT_BLOCKS {
            (slot, rest, span) = (DIRECT_BLOCKS, wanted - DIRECT_BLOCKS, per_block);
            while rest >= span {
                (slot, rest, span) = (slot + 1, rest - span, span * per_block);
            }
        }
        let mut block = number::<4>(&inode.map, length(4 * slot));
        while span > 1 && block != 0 {
            span /= per_block;
            block = number::<4>(&self.read_block(block)?, length(4 * (rest / span)));
            rest %= span;
        }
        Ok(Run { start: Some(block).filter(|block| *block != 0), blocks: 1 })
    }
}
