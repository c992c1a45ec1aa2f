//! Copying blobs and layers, into a new blob or out to a file.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use aenv_layers::{Codec, Descriptor, ExportError, Merged, Stack};
use aenv_store::{Reserve, Store};
use aenv_types::{BlobId, MIB};

use super::{Result, StorageError};
use crate::identity;
use crate::source::{FileSource, open_stack};

const BUFFER: usize = 1 << 20;

/// Makes copies of a store's blobs and layers.
pub(super) struct Copier<'a> {
    pub(super) store: &'a Store,
    pub(super) reserve: Reserve,
}

impl Copier<'_> {
    pub(super) fn merge(&self, layers: &[BlobId], into: &BlobId, bottom: bool) -> Result<()> {
        let (stack, staged) = (self.open_checked(layers)?, self.store.stage()?);
        let mut out = BufWriter::with_capacity(BUFFER, self.reserve.guard(staged.file()));
        let written = Merged::new(&stack, bottom, 0).write(identity(into), &mut out);
        let written = written.and_then(|()| Ok(out.flush()?));
        written.map_err(|source| StorageError::Merge { into: into.clone(), source })?;
        self.store.commit(&staged, into)?;
        Ok(())
    }

    pub(super) fn copy_out(&self, id: &BlobId, path: &Path) -> Result<()> {
        self.store.verify_local(id)?;
        let blob = self.store.open_blob(id)?;
        let copy = || -> io::Result<()> {
            let mut file = self.reserve.guard(File::create(path)?);
            let mut buffer = vec![0; BUFFER];
            for offset in (0..blob.size()).step_by(BUFFER) {
                buffer.truncate(usize::try_from(blob.size() - offset).unwrap_or(BUFFER));
                blob.read_exact_at(&mut buffer, offset)?;
                file.write_all(&buffer)?;
            }
            Ok(())
        };
        copy().map_err(StorageError::copying(path))
    }

    pub(super) fn export(
        &self,
        layers: &[BlobId],
        bottom: bool,
        size: u64,
        uuid: &BlobId,
        path: &Path,
    ) -> Result<Descriptor> {
        let stack = self.open_checked(layers)?;
        let write = || -> Result<_, ExportError> {
            let mut out = BufWriter::with_capacity(BUFFER, self.reserve.guard(File::create(path)?));
            Merged::new(&stack, bottom, size).export(identity(uuid), Codec::Lz4, &mut out)?;
            out.flush()?;
            Ok(Descriptor::of(&FileSource::open(path)?)?)
        };
        write().map_err(StorageError::copying(path))
    }

    pub(super) fn flatten(&self, layers: &[BlobId], size: u64, path: &Path) -> Result<()> {
        write_sparse(&self.open_checked(layers)?, size, path).map_err(StorageError::copying(path))
    }

    /// Verifies and opens layers. A copy gets new checksums, which must not hide damage.
    fn open_checked(&self, layers: &[BlobId]) -> Result<Stack> {
        layers.iter().try_for_each(|id| self.store.verify_local(id).map(drop))?;
        Ok(open_stack(self.store, layers)?)
    }
}

fn write_sparse(stack: &Stack, size: u64, path: &Path) -> io::Result<()> {
    let file = File::create(path)?;
    let mut buffer = Vec::new();
    for range in stack.data() {
        let (mut offset, end) = (range.start.offset(), range.end.offset().min(size));
        while offset < end {
            let length = (end - offset).min(MIB);
            buffer.resize(usize::try_from(length).map_err(io::Error::other)?, 0);
            stack.read_at(&mut buffer, offset)?;
            file.write_all_at(&buffer, offset)?;
            offset += length;
        }
    }
    file.set_len(size)
}
