//! Using what another node made.
//!
//! A node reads only its own files and the shared store. So before it builds on a snapshot or a
//! layer that is not stored, it has the writer upload that. Every blob of a node's own snapshots is
//! then either its own or stored, and it can always upload them without anybody's help.

use std::time::Duration;

use aenv_catalog::Level;
use aenv_types::peers::Call;
use aenv_types::{BlobId, Cached, Manifest, SnapshotId};

use crate::error::{Failure, Result};
use crate::loading::Loader;
use crate::peers::LONG;

/// Returns false if what was to be obtained is lost, and must be made again.
fn unless_lost(obtained: Result<()>) -> Result<bool> {
    match obtained {
        Err(Failure::Away(_) | Failure::Torn | Failure::Gone) => Ok(false),
        obtained => obtained.map(|()| true),
    }
}

impl Loader {
    /// Remembers that this node can read the snapshot.
    pub(crate) fn note_readable(&self, snapshot: &SnapshotId) {
        if self.stores.is_clustered() {
            self.readable.lock().insert(snapshot.clone(), ());
        }
    }

    pub fn note_start(&self, manifest: &Manifest) {
        if self.stores.is_clustered() {
            let mut blobs = self.started.lock();
            manifest.blobs().for_each(|blob| _ = blobs.insert(blob.clone(), ()));
        }
    }

    /// The blobs that the latest starts read, which the cache most likely still has.
    pub fn cached(&self) -> Cached {
        Cached::of(self.started.lock().iter().map(|(blob, ())| blob))
    }

    /// Returns once this node can read all of the snapshot.
    pub async fn obtain(&self, manifest: &Manifest) -> Result<()> {
        Box::pin(self.make_readable(manifest)).await
    }

    async fn make_readable(&self, manifest: &Manifest) -> Result<()> {
        let id = &manifest.id;
        if !self.stores.is_clustered() || self.readable.lock().get(id).is_some() {
            return Ok(());
        }
        match self.stores.catalog.snapshots.whereabouts(id).await? {
            // A guest that is to boot has a manifest of its own, of a disk that has been obtained.
            None => return Ok(()),
            Some((Level::Torn, _)) => return Err(Failure::Torn),
            Some((_, None)) => {}
            Some((_, Some(_))) => {
                self.levels.raise(id, Level::Stored).await?;
                match self.stores.catalog.snapshots.level(id).await? {
                    Some(Level::Stored) => {}
                    None => return Err(Failure::Gone),
                    Some(_) => return Err(Failure::Torn),
                }
            }
        }
        // Nodes that start a new image together must agree on who is there to share the reading. One
        // that missed a node which has just joined would fetch that node's share too.
        self.peers.live(Duration::ZERO).await?;
        self.stores.learn_logins(&Vec::from_iter(manifest.blobs().cloned())).await?;
        self.note_readable(id);
        Ok(())
    }

    /// Like [`Self::obtain`], for a snapshot that can be made again. Returns false if it has to be.
    pub async fn obtain_unless_lost(&self, manifest: &Manifest) -> Result<bool> {
        unless_lost(self.obtain(manifest).await)
    }

    /// Like [`Self::obtain_unless_lost`], for a remembered layer that the caller is holding.
    pub async fn obtain_layer(&self, layer: &BlobId) -> Result<bool> {
        if !self.stores.is_clustered() {
            return Ok(true);
        }
        let Some(maker) = self.stores.catalog.results.layer_whereabouts(layer).await? else {
            return Ok(true);
        };
        unless_lost(Box::pin(self.peers.ask(&maker, &Call::Upload(layer.clone()), LONG)).await)
    }
}
