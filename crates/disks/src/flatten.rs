//! Making a plain file of a stack of layers.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use aenv_layers::{FormatError, Layer, Stack};
use aenv_store::{Store, StoreError};
use aenv_types::{BlobId, MIB};

use crate::source::BlobSource;

#[derive(Debug, thiserror::Error)]
pub enum FlattenError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("the layer {id} is damaged")]
    Layer { id: BlobId, source: FormatError },
    #[error("cannot copy the layers")]
    Copy(#[from] io::Error),
}

/// Writes `layers`, bottom first, as a sparse file of `size` bytes. It blocks and needs no daemon.
pub fn flatten(
    store: &Store,
    layers: &[BlobId],
    size: u64,
    path: &Path,
) -> Result<(), FlattenError> {
    let mut stack = Stack::default();
    for id in layers {
        let layer = Layer::open(BlobSource(store.open_blob(id)?));
        stack = stack
            .with(layer.map_err(|source| FlattenError::Layer { id: id.clone(), source })?.into());
    }
    let file = File::create(path)?;
    let mut buffer = Vec::new();
    let extents = stack.layers().iter().flat_map(|layer| layer.extents());
    for extent in extents.filter(|extent| extent.data.is_some()) {
        let (mut offset, end) = (extent.start.offset(), extent.end.offset());
        while offset < end {
            let length = (end - offset).min(MIB);
            buffer.resize(usize::try_from(length).map_err(io::Error::other)?, 0);
            stack.read_at(&mut buffer, offset)?;
            file.write_all_at(&buffer, offset)?;
            offset += length;
        }
    }
    Ok(file.set_len(size)?)
}
