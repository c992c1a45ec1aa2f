//! The names in a directory.
//!
//! A directory is read whole and kept for a while. The blocks of a hashed directory's index look
//! like unused entries, so the index needs no reading.

use std::io;
use std::sync::Arc;

use crate::{Filesystem, check, length, number, small};

const MOST_DIRECTORY_BYTES: u64 = 64 << 20;
const MOST_KEPT_BYTES: u64 = 8 << 20;
const HEAD_BYTES: usize = 8;

#[derive(Debug)]
pub struct Entry {
    pub name: Box<[u8]>,
    pub inode: u32,
    /// The type, as the bits of a mode. Zero on a filesystem that does not record it.
    pub kind: u32,
}

/// A directory's entries in the order of their names, without `.` and `..`.
#[derive(Debug)]
pub struct Directory(pub Vec<Entry>);

impl Directory {
    pub fn find(&self, name: &[u8]) -> Option<&Entry> {
        self.0.binary_search_by(|entry| (*entry.name).cmp(name)).ok().map(|at| &self.0[at])
    }
}

impl Filesystem {
    pub fn list(&self, number: u32) -> io::Result<Arc<Directory>> {
        if let Some(known) = self.listed.lock().0.get(&number) {
            return Ok(Arc::clone(known));
        }
        let (inode, mut entries) = (self.inode(number)?, Vec::new());
        check(inode.size <= MOST_DIRECTORY_BYTES, "a directory is too large")?;
        for block in self.read(&inode, 0, inode.size)?.chunks(length(self.geometry.block_bytes)) {
            parse(block, &mut entries)?;
        }
        entries.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        let (directory, mut listed) = (Arc::new(Directory(entries)), self.listed.lock());
        if listed.1 > MOST_KEPT_BYTES {
            *listed = Default::default();
        }
        listed.0.insert(number, Arc::clone(&directory));
        listed.1 += inode.size.max(1024);
        Ok(directory)
    }
}

fn parse(mut block: &[u8], entries: &mut Vec<Entry>) -> io::Result<()> {
    const KINDS: [u32; 8] = [0, 0o10, 0o4, 0o2, 0o6, 0o1, 0o14, 0o12];
    // A hole has nothing in it.
    while block.iter().any(|byte| *byte != 0) {
        let (record, name) = (length(number::<2>(block, 4)), length(number::<1>(block, 6)));
        check(HEAD_BYTES + name <= record && record <= block.len(), "a directory is damaged")?;
        let (inode, name) = (small(number::<4>(block, 0)), &block[HEAD_BYTES..][..name]);
        if inode != 0 && !matches!(name, b"." | b"..") {
            check(
                !name.is_empty() && !name.contains(&b'/') && !name.contains(&0),
                "a name is damaged",
            )?;
            let kind = KINDS.get(usize::from(block[7])).unwrap_or(&0) << 12;
            entries.push(Entry { name: name.into(), inode, kind });
        }
        block = &block[record..];
    }
    Ok(())
}
