//! What the daemon does with whole blobs and layers.

mod call;
mod copy;

use std::error::Error;
use std::path::{Path, PathBuf};

use aenv_layers::ExportError;
use aenv_store::{CertificateError, Reserve, Store, StoreError, Trace, gather};
use aenv_types::BlobId;

pub(crate) use self::call::{Answer, Call};
use self::copy::Copier;
use crate::source::{open_layer, open_stack};

type Result<T, E = StorageError> = std::result::Result<T, E>;

/// Work on whole blobs failed.
#[derive(Debug, thiserror::Error)]
pub(crate) enum StorageError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("cannot write {}", path.display())]
    Copy { path: PathBuf, source: ExportError },
    #[error("cannot merge layers into blob {into}")]
    Merge { into: BlobId, source: ExportError },
    #[error(transparent)]
    Certificate(#[from] CertificateError),
    #[error("no trace was started")]
    NoTrace,
}

impl StorageError {
    pub(crate) fn copying<E: Into<ExportError>>(path: &Path) -> impl Fn(E) -> Self {
        |error| {
            let source = error.into();
            match StoreError::within(&source) {
                Some(error) => Self::Store(error.clone()),
                None => Self::Copy { path: path.to_owned(), source },
            }
        }
    }

    /// Returns the store's error if this only wraps one, and otherwise this error.
    pub(crate) fn inner(&self) -> &(dyn Error + 'static) {
        if let Self::Store(error) = self { error } else { self }
    }
}

/// Carries out one call. `trace` is the trace that the call's connection has started, if any.
pub(crate) fn answer(
    store: &Store,
    reserve: Reserve,
    trace: &mut Option<Trace>,
    call: Call,
) -> Result<Answer> {
    let copier = Copier { store, reserve };
    match call {
        Call::Sync(blobs) => store.sync(&blobs)?,
        Call::Upload(blobs) => store.upload(&blobs)?,
        Call::UploadCopy(blobs) => store.upload_copy(&blobs)?,
        Call::Remove(blobs) => store.remove_all(&blobs)?,
        Call::RemoveStored(blobs) => store.remove_stored(&blobs)?,
        Call::Verify(blob) => store.verify(&blob)?,
        Call::Merge { layers, into, bottom } => copier.merge(&layers, &into, bottom)?,
        Call::CopyOut { blob, path } => copier.copy_out(&blob, path.as_ref())?,
        Call::Flatten { layers, size, path } => copier.flatten(&layers, size, path.as_ref())?,
        Call::Link(blob, target) => store.link(&blob, target)?,
        Call::StartTrace(blobs) => *trace = Some(store.start_trace(&blobs)?),
        Call::FinishTrace(into) => finish(trace.take().ok_or(StorageError::NoTrace)?, &into)?,
        Call::Prefetch(trace) => store.prefetch(&trace)?,
        Call::Warm(blobs) => store.warm(&blobs)?,
        Call::ReadSmall(blob) => {
            let bytes = store.get(&blob)?;
            return Ok(Answer::Bytes { length: bytes.len(), bytes });
        }
        Call::Serve(blob, portion) => {
            let bytes = store.serve(&blob, portion)?;
            return Ok(Answer::Bytes { length: bytes.len(), bytes });
        }
        Call::SetPeers(membership, live) => store.set_peers(membership, live)?,
        Call::Evict(blobs) => store.evict(&blobs)?,
        Call::Cached => return Ok(Answer::Blobs(store.cached()?)),
        Call::List => return Ok(Answer::Listed(store.list_all()?)),
        Call::ListLocal => return Ok(Answer::Listed(store.list_local()?)),
        Call::Usage => return Ok(Answer::Usage(store.usage()?)),
        Call::StackSize(layers) => return Ok(Answer::Size(open_stack(store, &layers)?.size())),
        Call::Linked(blob) => return Ok(Answer::Linked(store.linked(&blob)?)),
        Call::Overlaybd { layers, bottom, size, uuid, path } => {
            let made = copier.export(&layers, bottom, size, &uuid, path.as_ref())?;
            return Ok(Answer::Descriptor { size: made.size, digest: made.digest });
        }
    }
    Ok(Answer::Done)
}

/// A cold node must open the layers too, which this one may have done before the trace began.
fn finish(trace: Trace, into: &BlobId) -> Result<(), StoreError> {
    let blobs: Vec<_> = trace.blobs().cloned().collect();
    gather(&blobs, |blob| match open_layer(blob.clone()) {
        Err(error @ StoreError::WouldWait(_)) => Err(error),
        // It is a small blob, or it has gone, and a trace is only a hint.
        _ => Ok(()),
    })?;
    trace.finish(into)
}
