//! Blobs and files as the bytes of layers.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use aenv_layers::{FormatError, Layer, ReadAt, Stack};
use aenv_store::{Blob, Store, StoreError, gather};
use aenv_types::{BlobId, causes};

pub(crate) struct BlobSource(pub(crate) Blob);

impl ReadAt for BlobSource {
    fn size(&self) -> u64 {
        self.0.size()
    }

    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.0.read_exact_at(buffer, offset)
    }
}

pub(crate) struct FileSource {
    file: File,
    size: u64,
}

impl FileSource {
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        Ok(Self { size: file.metadata()?.len(), file })
    }
}

impl ReadAt for FileSource {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.file.read_exact_at(buffer, offset)
    }
}

/// Every error, now or from a later read, is a [`StoreError`] that names the blob.
pub(crate) fn open_layer(blob: Blob) -> Result<Layer, StoreError> {
    let layer = Layer::open(BlobSource(blob.clone())).map_err(|error| match &error {
        FormatError::Read(error) => explain(&blob, error),
        _ => damaged(&blob, format!("it is not a usable layer: {}", causes(&error))),
    })?;
    Ok(layer.explaining(move |error| explain(&blob, &error).into()))
}

/// What is not the store's own error comes from decoding its bytes.
fn explain(blob: &Blob, error: &io::Error) -> StoreError {
    StoreError::within(error).cloned().unwrap_or_else(|| damaged(blob, causes(error)))
}

fn damaged(blob: &Blob, reason: String) -> StoreError {
    blob.distrust();
    StoreError::corrupt(blob.id(), reason)
}

/// `layers` are bottom first. Those that must be fetched are opened in parallel.
pub(crate) fn open_stack(store: &Store, layers: &[BlobId]) -> Result<Stack, StoreError> {
    let layers = gather(layers, |id| open_layer(store.open_blob(id)?))?;
    Ok(layers.into_iter().fold(Stack::default(), |stack, layer| stack.with(Arc::new(layer))))
}
