//! A file's attributes and its bytes.

use std::io;

use crate::{Filesystem, ROOT, check, length, number, small};

/// The inodes below this one, but for the root, are the filesystem's own.
const FIRST_FILE: u32 = 11;
const MAP_BYTES: usize = 60;
const USES_EXTENTS: u64 = 0x8_0000;
const MOST_LINK_BYTES: u64 = 4095;

/// Seconds since 1970, and nanoseconds.
pub type Time = (i64, u32);

#[derive(Clone, Debug)]
pub struct Inode {
    pub number: u32,
    /// The type and the permissions, as `stat` gives them.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub links: u32,
    pub size: u64,
    pub sectors: u64,
    pub accessed: Time,
    pub modified: Time,
    pub changed: Time,
    pub(crate) uses_extents: bool,
    /// The top of the map of its blocks, a short link's target, or a device's number.
    pub(crate) map: [u8; MAP_BYTES],
}

impl Inode {
    /// A device's number, in the encoding that FUSE takes.
    pub fn device(&self) -> u32 {
        let old = number::<2>(&self.map, 0);
        small(if old != 0 { old } else { number::<4>(&self.map, 4) })
    }
}

impl Filesystem {
    pub fn inode(&self, number: u32) -> io::Result<Inode> {
        check(number == ROOT || number >= FIRST_FILE, "a name leads to a reserved inode")?;
        self.any_inode(number)
    }

    pub(crate) fn any_inode(&self, id: u32) -> io::Result<Inode> {
        let (geometry, index) = (&self.geometry, u64::from(id.wrapping_sub(1)));
        let group = index / geometry.inodes_per_group;
        check(group < geometry.groups(), "a name leads to no inode")?;
        let descriptor = self.descriptor(group)?;
        let table =
            self.offset(number::<4>(&descriptor, 0x8) | number::<4>(&descriptor, 0x28) << 32)?;
        let mut bytes = vec![0; length(geometry.inode_bytes.min(160))];
        self.read_disk(
            &mut bytes,
            table + index % geometry.inodes_per_group * geometry.inode_bytes,
        )?;
        // The fields after the first 128 bytes count only as far as the inode says.
        bytes.truncate(128 + length(number::<2>(&bytes, 0x80)));
        let (short, word) = (|at| number::<2>(&bytes, at), |at| number::<4>(&bytes, at));
        let time = |seconds, extra| {
            let seconds = i64::from(small(word(seconds)).cast_signed());
            (
                seconds + ((word(extra) & 3) << 32).cast_signed(),
                small(word(extra) >> 2).min(999_999_999),
            )
        };
        let size = word(0x4) | word(0x6c) << 32;
        check(short(0x1a) > 0 && size < 1 << 63, "a name leads to an inode that is not in use")?;
        Ok(Inode {
            number: id,
            mode: small(short(0)),
            uid: small(short(0x2) | short(0x78) << 16),
            gid: small(short(0x18) | short(0x7a) << 16),
            links: small(short(0x1a)),
            size,
            sectors: word(0x1c) | short(0x74) << 32,
            accessed: time(0x8, 0x8c),
            modified: time(0x10, 0x88),
            changed: time(0xc, 0x84),
            uses_extents: word(0x20) & USES_EXTENTS != 0,
            map: std::array::from_fn(|at| bytes[0x28 + at]),
        })
    }

    /// Reads up to `most` bytes of a file. It gives fewer only at the file's end.
    pub fn read(&self, inode: &Inode, offset: u64, most: u64) -> io::Result<Vec<u8>> {
        let (size, total) =
            (self.geometry.block_bytes, most.min(inode.size.saturating_sub(offset)));
        let (mut bytes, mut done) = (vec![0; length(total)], 0);
        while done < total {
            let (run, skip) = (self.run(inode, (offset + done) / size)?, (offset + done) % size);
            let count = (run.blocks * size - skip).min(total - done);
            if let Some(start) = run.start {
                let part = &mut bytes[length(done)..length(done + count)];
                self.read_disk(part, self.offset(start)? + skip)?;
            }
            done += count;
        }
        Ok(bytes)
    }

    pub fn read_link(&self, inode: &Inode) -> io::Result<Vec<u8>> {
        check(inode.size <= MOST_LINK_BYTES, "a link is too long")?;
        match inode.map.get(..length(inode.size)).filter(|target| target.len() < MAP_BYTES) {
            Some(target) => Ok(target.to_vec()),
            None => self.read(inode, 0, inode.size),
        }
    }
}
