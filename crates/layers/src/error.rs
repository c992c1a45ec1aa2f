//! How opening, sealing and exporting fail.

use std::io;

/// A blob could not be opened as a layer.
#[derive(Debug, thiserror::Error)]
pub enum FormatError {
    #[error("cannot read it")]
    Read(#[from] io::Error),
    #[error("invalid tar wrapper: {0}")]
    Tar(&'static str),
    #[error("invalid ZFile: {0}")]
    ZFile(&'static str),
    #[error("invalid LSMT: {0}")]
    Lsmt(&'static str),
    #[error("invalid LSMT: index entry {entry} {fault}")]
    Entry { entry: u64, fault: &'static str },
    #[error("it has {found} bytes, and its descriptor says {expected}")]
    Size { expected: u64, found: u64 },
    #[error("its digest is {found}, and its descriptor says {expected}")]
    Digest { expected: String, found: String },
}

/// A top could not be sealed. The disk is unchanged.
#[derive(Debug, thiserror::Error)]
pub enum SealError<E> {
    #[error("cannot write the layer's index")]
    Index(#[source] io::Error),
    #[error(transparent)]
    Publish(E),
}

/// A blob for other overlaybd programs could not be made.
#[derive(Debug, thiserror::Error)]
pub enum ExportError {
    #[error("cannot read the layer")]
    Read(#[source] io::Error),
    #[error("cannot write the blob")]
    Write(#[from] io::Error),
    #[error("the layer needs {0} index entries, and overlaybd reads at most 1,000,000")]
    TooManyEntries(u64),
}
