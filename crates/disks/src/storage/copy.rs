//! Copying blobs and layers, into a new blob or out to a file.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use aenv_layers::{Codec, Descriptor, ExportError, Merged};
use aenv_store::{Reserve, Store};
use aenv_types::BlobId;

use super::{StorageError, open_checked};
use crate::source::FileSource;

const BUFFER: usize = 1 << 20;

pub(super) fn merge(
    store: &Store,
    reserve: Reserve,
    layers: &[BlobId],
    into: &BlobId,
    bottom: bool,
) -> Result<(), StorageError> {
    let (stack, staged) = (open_checked(store, layers)?, store.stage()?);
    let mut out = BufWriter::with_capacity(BUFFER, reserve.guard(staged.file()));
    let written = Merged::new(&stack, bottom, 0).write(crate::identity(into), &mut out);
    let written = written.and_then(|()| Ok(out.flush()?));
    written.map_err(|source| StorageError::Merge { into: into.clone(), source })?;
    store.commit(&staged, into)?;
    Ok(())
}

pub(super) fn copy_out(
    store: &Store,
    reserve: Reserve,
    id: &BlobId,
    path: &Path,
) -> Result<(), StorageError> {
    store.verify_local(id)?;
    let blob = store.open_blob(id)?;
    let copy = || -> io::Result<()> {
        let (mut file, mut buffer) = (reserve.guard(File::create(path)?), vec![0; BUFFER]);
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
    store: &Store,
    reserve: Reserve,
    layers: &[BlobId],
    bottom: bool,
    size: u64,
    uuid: &BlobId,
    path: &Path,
) -> Result<Descriptor, StorageError> {
    let stack = open_checked(store, layers)?;
    let write = || -> Result<_, ExportError> {
        let mut out = BufWriter::with_capacity(BUFFER, reserve.guard(File::create(path)?));
        Merged::new(&stack, bottom, size).export(crate::identity(uuid), Codec::Lz4, &mut out)?;
        out.flush()?;
        Ok(Descriptor::of(&FileSource::open(path)?)?)
    };
    write().map_err(StorageError::copying(path))
}
