//! How work on snapshots fails.

use std::io;

use aenv_catalog::CatalogError;
use aenv_disks::{DisksError, Fault};
use aenv_store::{NoRoom, PeerError, StoreError};
use aenv_types::{Kind, NodeId, Refusable};

/// A step of storage work failed.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error(transparent)]
    Disks(#[from] DisksError),
    #[error(transparent)]
    Catalog(#[from] CatalogError),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("cannot use a local file")]
    Io(#[from] io::Error),
    #[error(transparent)]
    NoRoom(#[from] NoRoom),
    #[error("it was deleted")]
    Gone,
    #[error("it is torn: its host went down before it was on the disk")]
    Torn,
    #[error("node {0} is down, and has the only copy")]
    Away(NodeId),
    #[error("cannot have node {node} do its part")]
    Peer { node: NodeId, source: PeerError },
}

impl Refusable for Failure {
    fn kind(&self) -> Kind {
        match self {
            Self::Gone => Kind::NotFound,
            _ if self.is_full() => Kind::Full,
            _ if self.is_unavailable() => Kind::Unavailable,
            _ => Kind::Fault,
        }
    }

    fn hint(&self) -> Option<String> {
        match (self, self.kind()) {
            (Self::NoRoom(error), _) => error.hint(),
            (_, Kind::Full) => Some("`aenv df` shows the room on the disk and in the cache".into()),
            (_, Kind::Unavailable) => Some("nothing is lost; try again when it answers".into()),
            _ => None,
        }
    }
}

impl Failure {
    /// Whether the disk or the cache had no room.
    pub fn is_full(&self) -> bool {
        match self {
            Self::NoRoom(_) => true,
            Self::Catalog(error) => error.is_full(),
            Self::Io(error) => error.kind() == io::ErrorKind::StorageFull,
            _ => self.fault() == Some(Fault::Full),
        }
    }

    /// Whether the store, a registry, a node or the database did not answer, and may later.
    pub fn is_unavailable(&self) -> bool {
        match self {
            Self::Away(_) | Self::Peer { .. } => true,
            Self::Catalog(error) => error.is_unreachable(),
            _ => self.fault() == Some(Fault::Unavailable),
        }
    }

    pub(crate) fn fault(&self) -> Option<Fault> {
        if let Self::Disks(error) = self { error.fault() } else { None }
    }
}

pub(crate) type Result<T> = std::result::Result<T, Failure>;
