//! Finds the blocks that the journal's committed transactions replace. Its numbers are big-endian.

use std::collections::BTreeMap;
use std::io;

use crate::{Filesystem, Inode, check, length};

const MAGIC: u32 = 0xc03b_3998;
const DESCRIPTOR: u64 = 1;
const COMMIT: u64 = 2;
const REVOCATION: u64 = 5;
const HEAD_BYTES: usize = 12;
/// Features of the journal.
const WIDE: u64 = 0x2;
const CHECKSUMS_2: u64 = 0x8;
const CHECKSUMS_3: u64 = 0x10;
const KNOWN: u64 = 0x1f;
/// Flags of a descriptor's tag.
const ESCAPED: u64 = 0x1;
const SAME_UUID: u64 = 0x2;
const LAST: u64 = 0x8;
const MOST_BLOCKS: u64 = 1 << 20;

/// The journal's copy of a block.
pub(crate) struct Replayed {
    offset: u64,
    /// The block begins with the journal's magic number, which the copy has zeros for.
    is_escaped: bool,
}

impl Replayed {
    pub fn read(&self, filesystem: &Filesystem) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length(filesystem.geometry.block_bytes)];
        (filesystem.disk)(&mut bytes, self.offset)?;
        if self.is_escaped {
            bytes[..4].copy_from_slice(&MAGIC.to_be_bytes());
        }
        Ok(bytes)
    }
}

fn field(bytes: &[u8], at: usize, width: usize) -> u64 {
    let field = bytes.get(at..at + width).unwrap_or_default();
    field.iter().fold(0, |value, byte| value << 8 | u64::from(*byte))
}

pub(crate) fn replay(
    filesystem: &Filesystem,
    journal: &Inode,
) -> io::Result<BTreeMap<u64, Replayed>> {
    let place = |index| {
        let start = filesystem.run(journal, index)?.start;
        check(start.is_some(), "its journal has a hole").map(|()| start.unwrap_or_default())
    };
    let head = filesystem.read_block(place(0)?)?;
    let [end, first, mut sequence, start, features] =
        [0x10, 0x14, 0x18, 0x1c, 0x28].map(|at| field(&head, at, 4));
    let is_sound =
        field(&head, 0, 4) == MAGIC.into() && features & !KNOWN == 0 && end <= MOST_BLOCKS;
    check(is_sound && start < end && first < end, "its journal is damaged")?;
    let has = |feature| features & feature != 0;
    let number_bytes = if has(WIDE) { 8 } else { 4 };
    let tag_bytes =
        if has(CHECKSUMS_3) { 16 } else { number_bytes + if has(CHECKSUMS_2) { 6 } else { 4 } };
    let tail_bytes = if has(CHECKSUMS_2 | CHECKSUMS_3) { 4 } else { 0 };

    let (mut replayed, mut written, mut revoked) = (BTreeMap::new(), Vec::new(), Vec::new());
    // The log is a ring, and a start of 0 says that it is empty.
    let mut log = (start..end).chain(first..start).filter(|_| start != 0).map(place);
    while let Some(block) = log.next() {
        let block = filesystem.read_block(block?)?;
        if (field(&block, 0, 4), field(&block, 8, 4)) != (MAGIC.into(), sequence) {
            break;
        }
        match field(&block, 4, 4) {
            DESCRIPTOR => {
                let mut at = HEAD_BYTES;
                while at + tag_bytes <= block.len() - tail_bytes
                    && let Some(copy) = log.next()
                {
                    let high = if has(WIDE) { field(&block, at + 8, 4) } else { 0 };
                    let (target, flags) =
                        (high << 32 | field(&block, at, 4), field(&block, at + 6, 2));
                    let (offset, is_escaped) = (filesystem.offset(copy?)?, flags & ESCAPED != 0);
                    written.push((target, Replayed { offset, is_escaped }));
                    at += tag_bytes + if flags & SAME_UUID == 0 { 16 } else { 0 };
                    if flags & LAST != 0 {
                        break;
                    }
                }
            }
            REVOCATION => {
                let records =
                    block.get(16..length(field(&block, HEAD_BYTES, 4))).unwrap_or_default();
                revoked.extend(
                    records.chunks_exact(number_bytes).map(|it| field(it, 0, number_bytes)),
                );
                check(revoked.len() as u64 <= 16 * MOST_BLOCKS, "its journal is damaged")?;
            }
            COMMIT => {
                replayed.extend(written.drain(..));
                for block in revoked.drain(..) {
                    replayed.remove(&block);
                }
                sequence = (sequence + 1) & u64::from(u32::MAX);
            }
            _ => break,
        }
    }
    Ok(replayed)
}
