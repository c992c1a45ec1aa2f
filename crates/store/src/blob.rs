//! A finished blob, open for reading.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};

use aenv_types::BlobId;

/// Differs once a blob's file has been replaced, cut or written to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stamp {
    inode: u64,
    pub(crate) size: u64,
    modified: (i64, i64),
}

impl Stamp {
    pub(crate) fn of(metadata: &Metadata) -> Self {
        let modified = (metadata.mtime(), metadata.mtime_nsec());
        Self { inode: metadata.ino(), size: metadata.len(), modified }
    }
}

/// A blob's stored bytes. It stays readable after the blob is removed.
#[derive(Debug)]
pub struct Blob {
    id: BlobId,
    file: File,
    stamp: Stamp,
}

impl Blob {
    pub(crate) fn new(id: &BlobId, file: File) -> io::Result<Self> {
        Ok(Self { id: id.clone(), stamp: Stamp::of(&file.metadata()?), file })
    }

    pub fn size(&self) -> u64 {
        self.stamp.size
    }

    /// As of when the blob was opened.
    pub fn stamp(&self) -> Stamp {
        self.stamp
    }

    /// Fills all of `buffer`, or fails with an error that names the blob.
    pub fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.file.read_exact_at(buffer, offset).map_err(|error| {
            let text = format!("cannot read blob {} at byte {offset}: {error}", self.id);
            io::Error::new(error.kind(), text)
        })
    }
}
