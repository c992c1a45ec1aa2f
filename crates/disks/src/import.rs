//! Making a layer of a plain file.

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use aenv_layers::{
    ExportError, FormatError, Layer, LsmtWriter, Merged, PAGE, SECTOR, Sector, Stack, is_zero,
};
use aenv_store::{Reserve, Store, StoreError};
use aenv_types::{BlobId, MIB, PAGE_SIZE};
use rustix::io::Errno;

use crate::source::FileSource;

/// A file could not be stored as a layer.
#[derive(Debug, thiserror::Error)]
pub enum ImportError {
    #[error("cannot read {}", path.display())]
    Read { path: PathBuf, source: io::Error },
    #[error("{} is not a usable layer", path.display())]
    Format { path: PathBuf, source: FormatError },
    #[error("cannot write the layer")]
    Write(#[from] io::Error),
    #[error(transparent)]
    Store(#[from] StoreError),
}

/// Stores the non-zero blocks of a plain file as the bottom layer `id`. It blocks, needs no
/// daemon, and does not sync.
pub fn import_file(store: &Store, id: &BlobId, file: &Path) -> Result<(), ImportError> {
    let unreadable = |source| ImportError::Read { path: file.to_owned(), source };
    let input = File::open(file).map_err(unreadable)?;
    let metadata = input.metadata().map_err(unreadable)?;
    if !metadata.is_file() {
        return Err(unreadable(io::Error::other("it is not a plain file")));
    }
    let staged = store.stage()?;
    let out = BufWriter::with_capacity(256 * PAGE, staged.file());
    let mut layer = LsmtWriter::new(out, crate::identity(id), metadata.len())?;

    let (mut chunk, mut next) = (Vec::new(), 0);
    while let Some(offset) = read_data(&input, next, &mut chunk).map_err(unreadable)? {
        for (at, block) in (offset..).step_by(PAGE).zip(chunk.chunks(PAGE)) {
            if !is_zero(block) {
                layer.data(Sector(at / SECTOR), block)?;
            }
        }
        next = offset + MIB;
    }
    layer.finish()?.flush()?;
    store.commit(&staged, id)?;
    Ok(())
}

/// Checks a layer's file, in any of overlaybd's forms, and stores a bare copy as the blob `id`.
/// None of the file's bytes are trusted. It blocks, needs no daemon, and does not sync.
pub fn import_layer(
    store: &Store,
    reserve: Reserve,
    id: &BlobId,
    file: &Path,
) -> Result<(), ImportError> {
    let unreadable = |source| ImportError::Read { path: file.to_owned(), source };
    let layer = Layer::open(FileSource::open(file).map_err(unreadable)?);
    let layer = layer.map_err(|source| ImportError::Format { path: file.to_owned(), source })?;
    let (stack, staged) = (Stack::default().with(layer.into()), store.stage()?);
    let mut out = BufWriter::with_capacity(256 * PAGE, reserve.guard(staged.file()));
    match Merged::new(&stack, false, 0).write(crate::identity(id), &mut out) {
        Ok(()) => out.flush()?,
        Err(ExportError::Read(error)) => return Err(unreadable(error)),
        Err(ExportError::Write(error)) => return Err(error.into()),
        Err(error) => return Err(io::Error::other(error).into()),
    }
    store.commit(&staged, id)?;
    Ok(())
}

/// Skips holes from `from` on, reads up to a mebibyte padded to whole sectors, and says from where.
fn read_data(mut file: &File, from: u64, chunk: &mut Vec<u8>) -> io::Result<Option<u64>> {
    let offset = match rustix::fs::seek(file, rustix::fs::SeekFrom::Data(from)) {
        Err(Errno::NXIO) => return Ok(None),
        data => data? / PAGE_SIZE * PAGE_SIZE,
    };
    file.seek(SeekFrom::Start(offset))?;
    chunk.clear();
    let length = file.take(MIB).read_to_end(chunk)? as u64;
    io::repeat(0).take(length.next_multiple_of(SECTOR) - length).read_to_end(chunk)?;
    Ok(Some(offset))
}
