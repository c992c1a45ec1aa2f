//! Using what another node made.
//!
//! A node reads only its own files and the shared store. So before it builds on a snapshot or a
//! layer that is not stored, it has the writer upload that. Every blob of a node's own snapshots is
//! then either its own or stored, and it can always upload them without anybody's help.

use std::time::Duration;

use aenv_catalog::Level;
use aenv_disks::RemoteBlob;
use aenv_types::peers::PeerCall;
use aenv_types::{BlobId, Cached, Manifest, SnapshotId};
use hashlink::LruCache;
use parking_lot::Mutex;

use super::depot::{Depot, Failure, Result};
use super::fleet::LONG;
use crate::Node;
use crate::parts::Parts;

#[derive(Debug)]
pub(super) struct Reached {
    /// Those that can be read here. It spares their starts a query.
    snapshots: Mutex<LruCache<SnapshotId, ()>>,
    /// Those of the latest starts.
    blobs: Mutex<LruCache<BlobId, ()>>,
}

impl Default for Reached {
    fn default() -> Self {
        Self {
            snapshots: LruCache::new(16_384).into(),
            blobs: LruCache::new(Cached::MOST_BLOBS).into(),
        }
    }
}

impl Depot {
    pub fn note_own(&self, snapshot: &SnapshotId) {
        if self.is_clustered() {
            self.reached.snapshots.lock().insert(snapshot.clone(), ());
        }
    }

    pub fn note_start(&self, manifest: &Manifest) {
        if self.is_clustered() {
            let mut blobs = self.reached.blobs.lock();
            manifest.blobs().for_each(|blob| _ = blobs.insert(blob.clone(), ()));
        }
    }

    pub async fn obtain(&self, manifest: &Manifest) -> Result<()> {
        let id = &manifest.id;
        if !self.is_clustered() || self.reached.snapshots.lock().get(id).is_some() {
            return Ok(());
        }
        match self.catalog.snapshots.whereabouts(id).await? {
            // A guest that is to boot has a manifest of its own, of a disk that has been obtained.
            None => return Ok(()),
            Some((Level::Torn, _)) => return Err(Failure::Torn),
            Some((_, None)) => {}
            Some((_, Some(_))) => {
                self.raise(id, Level::Stored).await?;
                match self.catalog.snapshots.level(id).await? {
                    Some(Level::Stored) => {}
                    None => return Err(Failure::Gone),
                    Some(_) => return Err(Failure::Torn),
                }
            }
        }
        // Nodes that start a new image together must agree on who is there to share the reading. One
        // that missed a node which has just joined would fetch that node's share too.
        self.peers(Duration::ZERO).await?;
        self.learn_logins(&Vec::from_iter(manifest.blobs().cloned())).await?;
        self.note_own(id);
        Ok(())
    }

    /// Logins are not in the shared store.
    pub async fn learn_logins(&self, blobs: &[BlobId]) -> Result<()> {
        if self.is_clustered() {
            for (link, target) in self.catalog.logins.of::<RemoteBlob>(blobs).await? {
                self.disks.link(&link, target).await?;
            }
        }
        Ok(())
    }
}

/// False for what must be made again.
fn unless_lost(obtained: Result<()>) -> Result<bool> {
    match obtained {
        Err(Failure::Away(_) | Failure::Torn | Failure::Gone) => Ok(false),
        obtained => obtained.map(|()| true),
    }
}

impl Parts {
    /// Returns once this node can read all of the snapshot.
    pub(crate) async fn obtain(&self, manifest: &Manifest) -> Result<()> {
        Box::pin(self.keeper.depot.obtain(manifest)).await
    }

    /// The same for a result that can be made again. False if it has to be.
    pub(crate) async fn obtain_result(&self, manifest: &Manifest) -> Result<bool> {
        unless_lost(self.obtain(manifest).await)
    }

    /// The same for a remembered layer, which the caller is holding.
    pub(crate) async fn obtain_layer(&self, layer: &BlobId) -> Result<bool> {
        let depot = &self.keeper.depot;
        if !depot.is_clustered() {
            return Ok(true);
        }
        let Some(maker) = depot.catalog.results.layer_whereabouts(layer).await? else {
            return Ok(true);
        };
        unless_lost(Box::pin(depot.ask(&maker, &PeerCall::Upload(layer.clone()), LONG)).await)
    }

    /// Lets other nodes reach what a link stands for in the ways that this one does.
    pub(crate) async fn share_login(&self, link: &BlobId) -> Result<()> {
        let depot = &self.keeper.depot;
        if depot.is_clustered()
            && let Some(target) = depot.disks.linked(link).await?
        {
            depot.catalog.logins.set(link, &target).await?;
        }
        Ok(())
    }
}

impl Node {
    /// Makes a snapshot readable on this node. Gives false if it is lost, as when its node has died.
    pub async fn obtain_unless_lost(&self, manifest: &Manifest) -> Result<bool> {
        self.parts.obtain_result(manifest).await
    }

    /// The blobs that its latest starts read, and that its cache so most likely has.
    pub fn cached(&self) -> Cached {
        Cached::of(self.parts.keeper.depot.reached.blobs.lock().iter().map(|(blob, ())| blob))
    }
}
