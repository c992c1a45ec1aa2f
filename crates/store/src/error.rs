//! How the store fails.

use std::io;
use std::path::{Path, PathBuf};

use aenv_types::BlobId;

/// Opening a store failed.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("cannot set up the store at {}", dir.display())]
    Io { dir: PathBuf, source: io::Error },
    #[error("the store at {} has format `{found}`, and this aenv knows only `{known}`", dir.display())]
    Version { dir: PathBuf, found: String, known: &'static str },
}

/// Reading or changing a store failed.
#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("blob {0} is missing from the store")]
    Missing(BlobId),
    #[error("blob {id} is corrupt: {reason}")]
    Corrupt { id: BlobId, reason: &'static str },
    #[error("cannot {action} blob {id}")]
    Blob { action: &'static str, id: BlobId, source: io::Error },
    #[error("cannot use the store's directory {}", path.display())]
    Directory { path: PathBuf, source: io::Error },
}

impl StoreError {
    pub(crate) fn directory(path: &Path, source: io::Error) -> Self {
        Self::Directory { path: path.to_owned(), source }
    }
}
