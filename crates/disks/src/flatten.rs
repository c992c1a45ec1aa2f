//! Making a plain file of a stack of layers.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use aenv_layers::Stack;
use aenv_store::Store;
use aenv_types::{BlobId, MIB};

use crate::StorageError;
use crate::storage::open_checked;

/// Writes `layers`, bottom first, as a sparse file of `size` bytes. It blocks and needs no daemon.
pub(crate) fn flatten(
    store: &Store,
    layers: &[BlobId],
    size: u64,
    path: &Path,
) -> Result<(), StorageError> {
    write(&open_checked(store, layers)?, size, path).map_err(StorageError::copying(path))
}

fn write(stack: &Stack, size: u64, path: &Path) -> io::Result<()> {
    let file = File::create(path)?;
    let mut buffer = Vec::new();
    for run in stack.data() {
        let (mut offset, end) = (run.start.offset(), run.end.offset().min(size));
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
