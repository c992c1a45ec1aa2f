//! Applies the entries of a tar of changes, in which each directory comes before its contents.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader};

use aenv_types::agent::OPAQUE_XATTR;
use rustix::fs::FileType;

use super::libext2fs::{Ext4, Ino, ROOT};
use crate::UnpackError;
use crate::unpack::tar::{Entry, Kind, Reader};
use crate::unpack::{clean, split};

type Entries = HashMap<Vec<u8>, Ino>;

const BLOCK_BYTES: u64 = 4096;

/// Applies the tar on standard input to the disk that is standard output.
pub fn write_changes() -> Result<(), UnpackError> {
    let failed = |path: &[u8], source| UnpackError::Entry {
        path: format!("/{}", String::from_utf8_lossy(&clean(path))),
        source,
    };
    let disk = Ext4::open(c"/proc/self/fd/1").map_err(|error| failed(b"", error))?;
    let mut changer = Changer { disk, directories: HashMap::new() };
    let mut reader = Reader::new(BufReader::with_capacity(1 << 20, io::stdin()));
    while let Some(entry) = reader.next_entry().map_err(UnpackError::Archive)? {
        changer.apply(&entry, &mut reader).map_err(|error| failed(&entry.path, error))?;
    }
    reader.drain().map_err(UnpackError::Archive)?;
    changer.disk.close().map_err(|error| failed(b"", error))
}

struct Changer {
    disk: Ext4,
    /// The directories that the tar has named so far, by their paths, with the names in each.
    directories: HashMap<Vec<u8>, (Ino, Entries)>,
}

fn out_of_order() -> io::Error {
    io::Error::other("it comes before its directory, or before the file that it links to")
}

impl Changer {
    fn apply(&mut self, entry: &Entry, data: &mut Reader<impl BufRead>) -> io::Result<()> {
        let path = clean(&entry.path);
        let (dir, name) = split(&path);
        if name.is_empty() {
            return self.enter(path, ROOT, entry);
        }
        let (parent, names) = self.directories.get_mut(dir).ok_or_else(out_of_order)?;
        let parent = *parent;
        if let Some(&old) = names.get(name) {
            let is_opaque = entry.xattrs.iter().any(|(name, _)| name == OPAQUE_XATTR.as_bytes());
            if entry.kind == Kind::Directory && !is_opaque && self.disk.is_directory(old)? {
                return self.enter(path, old, entry);
            }
            names.remove(name);
            self.disk.remove(parent, name, old)?;
        }
        let made = match &entry.kind {
            Kind::Node { kind: FileType::CharacterDevice, major: 0, minor: 0 } => return Ok(()),
            Kind::Node { kind, major, minor } => {
                self.disk.make_node(parent, *kind, *major, *minor)?
            }
            Kind::Directory => self.disk.make_directory(parent)?,
            Kind::Symlink(target) => self.disk.make_symlink(parent, target)?,
            Kind::File { size, segments } => {
                let file = self.disk.make_file(parent, *size)?;
                let mut open = self.disk.open_file(file)?;
                for segment in segments {
                    let mut offset = segment.offset;
                    data.copy(segment.len, |bytes| {
                        let at = offset;
                        offset += bytes.len() as u64;
                        without_zeros(at, bytes).try_for_each(|(at, part)| open.write(at, part))
                    })?;
                }
                open.close().map(|()| file)?
            }
            Kind::HardLink(target) => {
                let target = clean(target);
                let (dir, name) = split(&target);
                let file = self.directories.get(dir).and_then(|(_, names)| names.get(name));
                let file = *file.ok_or_else(out_of_order)?;
                self.disk.count_link(file).map(|()| file)?
            }
        };
        self.disk.link(parent, name, made)?;
        self.directories.get_mut(dir).ok_or_else(out_of_order)?.1.insert(name.to_vec(), made);
        match entry.kind {
            Kind::Directory => self.enter(path, made, entry),
            Kind::HardLink(_) => Ok(()),
            _ => self.describe(made, entry),
        }
    }

    fn enter(&mut self, path: Vec<u8>, directory: Ino, entry: &Entry) -> io::Result<()> {
        self.directories.insert(path, (directory, self.disk.list(directory)?));
        self.describe(directory, entry)
    }

    fn describe(&self, file: Ino, entry: &Entry) -> io::Result<()> {
        let mut xattrs = entry.xattrs.iter().filter(|(name, _)| name != OPAQUE_XATTR.as_bytes());
        xattrs.try_for_each(|(name, value)| self.disk.set_xattr(file, name, value))?;
        self.disk.set_attributes(file, entry.mode, (entry.uid, entry.gid), entry.mtime)
    }
}

/// Cuts `bytes`, which begin at `offset` of a file, at its blocks. The parts that are all zeros are
/// left out, so that they stay holes.
fn without_zeros(offset: u64, bytes: &[u8]) -> impl Iterator<Item = (u64, &[u8])> {
    const ZEROS: [u8; 4096] = [0; 4096];
    let first = usize::try_from(offset.wrapping_neg() % BLOCK_BYTES).unwrap_or(0).min(bytes.len());
    let parts = [&bytes[..first]].into_iter().chain(bytes[first..].chunks(ZEROS.len()));
    let placed = parts.scan(offset, |next, part| {
        *next += part.len() as u64;
        Some((*next - part.len() as u64, part))
    });
    placed.filter(|(_, part)| **part != ZEROS[..part.len()])
}
