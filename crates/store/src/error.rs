//! How the store fails.

use std::error::Error;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aenv_types::BlobId;
use serde::{Deserialize, Serialize};

use crate::{Location, MIN_CACHE_SIZE};

/// Opening a store failed.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("cannot set up the store at {}", dir.display())]
    Io { dir: PathBuf, source: io::Error },
    #[error("the store at {} has format `{found}`, and this aenv knows only `{known}`", dir.display())]
    Version { dir: PathBuf, found: String, known: &'static str },
    #[error("a cache of {0} bytes is too small: the least is {MIN_CACHE_SIZE}")]
    CacheSize(u64),
    #[error("cannot use the shared store {location}: {reason}")]
    Shared { location: Location, reason: String },
    #[error("the shared store {0} belongs to another data directory or cluster")]
    Owner(Location),
    #[error("this data directory keeps its blobs in {earlier}, and was not given that store")]
    Moved { earlier: Location, record: PathBuf },
}

impl OpenError {
    pub fn hint(&self) -> Option<String> {
        match self {
            Self::Owner(_) => Some(
                "give each data directory or cluster its own prefix or directory, \
                 or they would delete each other's blobs"
                    .to_owned(),
            ),
            Self::Moved { record, .. } => Some(format!(
                "give it the same store, or a whole copy; to do without what is there, delete {}",
                record.display()
            )),
            _ => None,
        }
    }
}

/// The kinds of failure that a caller may handle differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fault {
    Missing,
    Corrupt,
    /// A shared store or a registry did not answer, or refused. Nothing is known to be lost.
    Unavailable,
    Full,
}

/// Reading or changing a store failed.
#[derive(Clone, Debug, thiserror::Error)]
pub enum StoreError {
    #[error("blob {0} is missing from the store")]
    Missing(BlobId),
    #[error("blob {id} is corrupt: {reason}")]
    Corrupt { id: BlobId, reason: String },
    #[error("cannot {action} blob {id}")]
    Blob { action: &'static str, id: BlobId, source: Arc<io::Error> },
    #[error("cannot use the store's directory {}", path.display())]
    Directory { path: PathBuf, source: Arc<io::Error> },
    #[error("cannot {action} blob {id}: {reason}")]
    Remote { action: &'static str, id: BlobId, fault: Fault, reason: String },
    #[error("cannot {action}: {reason}")]
    Shared { action: &'static str, fault: Fault, reason: String },
    #[error("there is no shared store to upload to")]
    NotShared,
    #[error("{needed} bytes do not fit in a cache that holds {room}")]
    TooLarge { needed: u64, room: u64 },
    /// Only in a [`Mode`](crate::Mode) that does not wait.
    #[error("blob {0} would have to be fetched")]
    WouldWait(BlobId),
}

impl StoreError {
    pub(crate) fn directory(path: &Path, source: io::Error) -> Self {
        Self::Directory { path: path.to_owned(), source: source.into() }
    }

    pub(crate) fn io(action: &'static str, id: &BlobId, source: io::Error) -> Self {
        if source.kind() == ErrorKind::UnexpectedEof {
            return Self::corrupt(id, "it is truncated");
        }
        Self::Blob { action, id: id.clone(), source: source.into() }
    }

    pub fn corrupt(id: &BlobId, reason: impl ToString) -> Self {
        Self::Corrupt { id: id.clone(), reason: reason.to_string() }
    }

    pub(crate) fn chunk(id: &BlobId, index: u64) -> Self {
        Self::corrupt(id, format!("chunk {index} fails its checksum"))
    }

    pub fn fault(&self) -> Option<Fault> {
        match self {
            Self::Missing(_) => Some(Fault::Missing),
            Self::Corrupt { .. } => Some(Fault::Corrupt),
            Self::Blob { source, .. } | Self::Directory { source, .. } => {
                is_full(source).then_some(Fault::Full)
            }
            Self::Remote { fault, .. } | Self::Shared { fault, .. } => Some(*fault),
            Self::TooLarge { .. } => Some(Fault::Full),
            Self::NotShared | Self::WouldWait(_) => None,
        }
    }

    /// The blob that the error is about.
    pub fn blob(&self) -> Option<&BlobId> {
        match self {
            Self::Missing(id) | Self::WouldWait(id) => Some(id),
            Self::Corrupt { id, .. } | Self::Blob { id, .. } | Self::Remote { id, .. } => Some(id),
            _ => None,
        }
    }

    /// The store's error that is `error` or among its causes.
    pub fn within<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a Self> {
        chain(error).find_map(|error| {
            error.downcast_ref().or_else(|| as_io(error)?.get_ref()?.downcast_ref())
        })
    }
}

impl Fault {
    /// Finds the kind of failure in `error` or among its causes.
    pub fn of(error: &(dyn Error + 'static)) -> Option<Self> {
        let full = || chain(error).filter_map(as_io).any(is_full).then_some(Self::Full);
        StoreError::within(error).and_then(StoreError::fault).or_else(full)
    }
}

impl From<StoreError> for io::Error {
    fn from(error: StoreError) -> Self {
        let kind = match &error {
            StoreError::WouldWait(_) => ErrorKind::WouldBlock,
            StoreError::Corrupt { .. } => ErrorKind::InvalidData,
            StoreError::Blob { source, .. } | StoreError::Directory { source, .. } => source.kind(),
            _ => ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}

fn chain<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}

fn as_io<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a io::Error> {
    error.downcast_ref().or_else(|| error.downcast_ref::<Arc<io::Error>>().map(Arc::as_ref))
}

pub(crate) fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
}
