//! Waiting until a snapshot is safe enough.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use aenv_catalog::Level;
use aenv_types::peers::Call;
use aenv_types::{Kind, Refusable, SnapshotId};
use tokio_util::sync::CancellationToken;

use crate::deletion::Deleter;
use crate::error::Failure;
use crate::merges::Merger;
use crate::peers::{LONG, Peers};
use crate::stores::Stores;
use crate::uploads::{Uploader, Urgency};

#[derive(Debug, thiserror::Error)]
pub enum WaitError {
    #[error("the server has no shared store, so nothing becomes `stored`")]
    NoSharedStore,
    #[error("it is torn: the host went down before it was on the disk")]
    Torn,
    #[error("the server is stopping")]
    Stopping,
    #[error(transparent)]
    Failed(#[from] Failure),
}

impl Refusable for WaitError {
    fn kind(&self) -> Kind {
        match self {
            Self::NoSharedStore => Kind::Invalid,
            Self::Torn => Kind::Fault,
            Self::Stopping => Kind::Stopping,
            Self::Failed(error) => error.kind(),
        }
    }

    fn hint(&self) -> Option<String> {
        match self {
            Self::NoSharedStore => Some("give `aenv serve` a --store, or wait for `synced`".into()),
            Self::Failed(error) => error.hint(),
            Self::Torn | Self::Stopping => None,
        }
    }
}

/// Raises snapshots from `written` to `synced` and `stored`.
#[derive(Debug)]
pub struct Levels {
    pub(crate) stores: Arc<Stores>,
    pub(crate) peers: Arc<Peers>,
    pub(crate) deleter: Arc<Deleter>,
    pub(crate) uploader: Arc<Uploader>,
    pub(crate) merger: Arc<Merger>,
    pub(crate) stopping: CancellationToken,
}

impl Levels {
    /// Refuses a level that this server can never reach.
    pub fn check_level(&self, wanted: Level) -> Result<(), WaitError> {
        if wanted == Level::Stored && self.stores.config.shared.is_none() {
            return Err(WaitError::NoSharedStore);
        }
        Ok(())
    }

    /// Raises the snapshot to `wanted` ahead of others. Gives its level when that is done or
    /// `limit` has passed, or `None` if it has gone.
    pub async fn reach(
        self: &Arc<Self>,
        id: &SnapshotId,
        wanted: Level,
        limit: Duration,
    ) -> Result<Option<Level>, WaitError> {
        self.check_level(wanted)?;
        // A task of its own, so that no upload is cut short because its caller has given up.
        let (raiser, raised) = (Arc::clone(self), id.clone());
        let raising = async move { raiser.raise(&raised, wanted).await };
        let raising = tokio::spawn(self.stopping.clone().run_until_cancelled_owned(raising));
        if let Ok(raised) = tokio::time::timeout(limit, raising).await {
            raised.ok().flatten().ok_or(WaitError::Stopping)??;
        }
        let level = self.stores.catalog.snapshots.level(id).await.map_err(Failure::from)?;
        if level == Some(Level::Torn) {
            return Err(WaitError::Torn);
        }
        // The record of a level must be as safe as the level.
        self.stores.catalog.sync().await.map_err(Failure::from)?;
        Ok(level)
    }

    /// Has the node that wrote a snapshot raise it to `wanted`, as no other node can.
    pub(crate) async fn raise(&self, id: &SnapshotId, wanted: Level) -> Result<(), Failure> {
        let snapshots = &self.stores.catalog.snapshots;
        let writer = match snapshots.whereabouts(id).await? {
            Some((level, Some(writer))) if level != Level::Torn && level < wanted => writer,
            Some((_, None)) => return self.raise_own(id, wanted).await,
            _ => return Ok(()),
        };
        let raised = self.peers.ask(&writer, &Call::Raise(id.clone(), wanted), LONG).await;
        // A node that is stopping uploads what it has, and answers nobody.
        if raised.is_err() && snapshots.level(id).await?.is_none_or(|level| level >= wanted) {
            return Ok(());
        }
        raised
    }

    /// Raises a snapshot that this node wrote.
    pub async fn raise_own(&self, id: &SnapshotId, wanted: Level) -> Result<(), Failure> {
        let snapshots = &self.stores.catalog.snapshots;
        if wanted >= Level::Synced
            && let Err(error) = self.sync(id).await
            && snapshots.level(id).await? == Some(Level::Written)
        {
            return Err(error);
        }
        if wanted == Level::Stored && snapshots.level(id).await? == Some(Level::Synced) {
            self.uploader.store_snapshot(id, Urgency::Awaited).await?;
        }
        Ok(())
    }

    /// Syncs a snapshot's blobs to the disk, unless that has been done.
    pub async fn sync(&self, id: &SnapshotId) -> Result<(), Failure> {
        let Stores { config, catalog, disks, .. } = &*self.stores;
        let snapshot = catalog.snapshots.get(id).await?;
        let Some(snapshot) = snapshot.filter(|snapshot| snapshot.level == Level::Written) else {
            return Ok(());
        };
        let mut blobs: HashSet<_> = snapshot.manifest.blobs().cloned().collect();
        if let Some(parent) = &snapshot.manifest.parent
            && let Some(parent) = catalog.snapshots.get(parent).await?
            && parent.level >= Level::Synced
        {
            for synced in parent.manifest.blobs() {
                blobs.remove(synced);
            }
        }
        // The daemon would look for these in the shared store, which may be slow.
        if config.shared.is_some() {
            for (uploaded, _) in catalog.uploads.sizes(&Vec::from_iter(blobs.clone())).await? {
                blobs.remove(&uploaded);
            }
        }
        self.deleter.note_recorded(blobs.iter().cloned());
        disks.sync(&Vec::from_iter(blobs)).await?;
        let generation = catalog.backups.next_generation(0).await?;
        let garbage = catalog.snapshots.mark_synced(id).await?;
        self.stores.sync_catalog(generation).await?;
        self.uploader.wake();
        self.merger.consider(snapshot.manifest);
        self.deleter.delete(garbage).await
    }
}
