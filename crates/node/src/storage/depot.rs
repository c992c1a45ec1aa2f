//! What the storage work shares, and its two local steps: syncing and deleting.

use std::collections::HashSet;
use std::io;
use std::time::Duration;

use aenv_catalog::{Catalog, CatalogError, Garbage, Level};
use aenv_disks::{Disks, DisksError, Fault};
use aenv_store::{PeerError, Store, StoreError};
use aenv_types::{BlobId, Kind, NodeId, Refusable, SnapshotId, causes};

use super::loading::Loaded;
use super::merges::Merges;
use super::reach::Reached;
use super::removals::Removals;
use super::strays::Recorded;
use super::uploads::Uploads;
use super::{Config, NoRoom};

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
    /// There is no room for it, on the disk or in the cache.
    pub fn is_full(&self) -> bool {
        match self {
            Self::NoRoom(_) => true,
            Self::Catalog(error) => error.is_full(),
            Self::Io(error) => error.kind() == io::ErrorKind::StorageFull,
            _ => self.fault() == Some(Fault::Full),
        }
    }

    /// The store, a registry, another node or the database does not answer, and may later.
    pub fn is_unavailable(&self) -> bool {
        match self {
            Self::Away(_) | Self::Peer { .. } => true,
            Self::Catalog(error) => error.is_unreachable(),
            _ => self.fault() == Some(Fault::Unavailable),
        }
    }

    pub(super) fn fault(&self) -> Option<Fault> {
        if let Self::Disks(error) = self { error.fault() } else { None }
    }
}

pub(super) type Result<T> = std::result::Result<T, Failure>;

#[derive(Debug)]
pub(super) struct Depot {
    pub config: Config,
    pub catalog: Catalog,
    pub store: Store,
    pub disks: Disks,
    /// The layer of this server's kernel modules. On a single machine it keeps a local copy.
    pub modules: BlobId,
    pub uploads: Uploads,
    pub removals: Removals,
    pub merges: Merges,
    pub loaded: Loaded,
    pub reached: Reached,
    pub recorded: Recorded,
}

impl Depot {
    pub fn new(config: &crate::Config) -> Self {
        Self {
            config: config.storage.clone(),
            catalog: config.catalog.clone(),
            store: config.store.clone(),
            disks: config.disks.clone(),
            modules: config.system.modules.clone(),
            uploads: Uploads::default(),
            removals: Removals::default(),
            merges: Merges::default(),
            loaded: Loaded::default(),
            reached: Reached::default(),
            recorded: Recorded::default(),
        }
    }

    pub async fn sync(&self, id: &SnapshotId) -> Result<()> {
        let snapshot = self.catalog.snapshots.get(id).await?;
        let Some(snapshot) = snapshot.filter(|snapshot| snapshot.level == Level::Written) else {
            return Ok(());
        };
        let mut blobs: HashSet<_> = snapshot.manifest.blobs().cloned().collect();
        if let Some(parent) = &snapshot.manifest.parent
            && let Some(parent) = self.catalog.snapshots.get(parent).await?
            && parent.level >= Level::Synced
        {
            for synced in parent.manifest.blobs() {
                blobs.remove(synced);
            }
        }
        // The daemon would look for these in the shared store, which may be slow.
        if self.config.shared.is_some() {
            for (uploaded, _) in self.catalog.uploads.sizes(&Vec::from_iter(blobs.clone())).await? {
                blobs.remove(&uploaded);
            }
        }
        self.note_recorded(blobs.iter().cloned());
        self.disks.sync(&Vec::from_iter(blobs)).await?;
        let generation = self.catalog.backups.next_generation(0).await?;
        let garbage = self.catalog.snapshots.mark_synced(id).await?;
        self.sync_catalog(generation).await?;
        self.uploads.wake();
        self.merges.consider(snapshot.manifest);
        self.delete(garbage).await
    }

    /// Syncs the catalog, and leaves a sign in the store that every earlier copy of it is outdated.
    pub async fn sync_catalog(&self, generation: i64) -> std::result::Result<(), CatalogError> {
        self.catalog.sync().await?;
        if let Err(error) = self.locally(move |store| store.set_generation(generation)).await {
            tracing::warn!("cannot note the catalog's generation: {}", causes(&error));
        }
        Ok(())
    }

    /// Deletes the local copies, and has the shared store's deleted.
    pub async fn delete(&self, Garbage(blobs): Garbage) -> Result<()> {
        if blobs.is_empty() {
            return Ok(());
        }
        self.merges.forget(&blobs);
        // A loss of power must not bring back a record whose blobs have gone.
        self.catalog.sync().await?;
        if self.config.shared.is_none() {
            return Ok(self.disks.remove(&blobs).await?);
        }
        self.disks.forget(&blobs).await?;
        let local = blobs.clone();
        let removed =
            self.locally(move |store| local.iter().try_for_each(|blob| store.remove(blob))).await;
        self.removals.add(blobs);
        removed
    }

    pub async fn locally<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store) -> std::result::Result<T, StoreError> + Send + 'static,
    ) -> Result<T> {
        let store = self.store.clone();
        Ok(tokio::task::spawn_blocking(move || work(&store)).await.map_err(io::Error::from)??)
    }
}

/// How long to leave a store alone that has failed so many times in a row.
pub(super) fn backoff(failures: u32) -> Duration {
    Duration::from_secs(1 << failures.min(6))
}
