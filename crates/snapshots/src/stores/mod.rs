//! The catalog, the local store and the disk daemon, which all work on snapshots uses.

mod modules;

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use aenv_catalog::{Catalog, CatalogError};
use aenv_disks::Disks;
use aenv_store::{NoRoom, Reserve, Store, StoreError, Writer};
use aenv_types::peers::Membership;
use aenv_types::{BlobId, causes};

use crate::error::Result;

/// The operator's settings for storage.
#[derive(Clone, Debug, Default)]
pub struct Config {
    /// The directory of the local store.
    pub dir: PathBuf,
    /// The shared store that the disk daemon has, as users name it.
    pub shared: Option<String>,
    /// What is kept free in `dir`.
    pub reserve: Reserve,
    /// Starts fetch nothing ahead.
    pub no_prefetch: bool,
    /// How long an image's template may go unused, unless it has a setting of its own.
    pub expire_unused_seconds: Option<u32>,
    /// Who this node is in its cluster. Absent on a single machine.
    pub membership: Option<Membership>,
    /// Whether this is a node of a cluster that has no directory for volumes.
    pub lacks_volumes: bool,
}

/// The places in which snapshots are recorded and kept.
#[derive(Debug)]
pub struct Stores {
    pub config: Config,
    pub catalog: Catalog,
    pub store: Store,
    pub disks: Disks,
    /// The layer of this server's kernel modules. A single machine always keeps a local copy.
    pub modules: BlobId,
    /// The host's boot id. What was not synced during a boot is not trusted after it.
    pub boot_id: String,
}

impl Stores {
    /// Syncs the catalog, and leaves a sign in the store that every earlier copy of it is outdated.
    pub(crate) async fn sync_catalog(
        &self,
        generation: i64,
    ) -> std::result::Result<(), CatalogError> {
        self.catalog.sync().await?;
        if let Err(error) = self.locally(move |store| store.set_generation(generation)).await {
            tracing::warn!("cannot note the catalog's generation: {}", causes(&error));
        }
        Ok(())
    }

    pub async fn locally<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store) -> std::result::Result<T, StoreError> + Send + 'static,
    ) -> Result<T> {
        let store = self.store.clone();
        Ok(tokio::task::spawn_blocking(move || work(&store)).await.map_err(io::Error::from)??)
    }

    pub fn is_clustered(&self) -> bool {
        self.config.membership.is_some()
    }

    /// Refuses new work if no more than the reserve of the disk is free.
    pub fn check_room(&self) -> std::result::Result<(), NoRoom> {
        self.check_room_for(Writer::NewWork)
    }

    /// Refuses `writer` if the disk is too full. If the check fails, the work gives a better error.
    pub fn check_room_for(&self, writer: Writer) -> std::result::Result<(), NoRoom> {
        let Ok(space) = rustix::fs::statvfs(&self.config.dir) else { return Ok(()) };
        self.config.reserve.room(&space, writer).map(drop)
    }

    /// The uncompressed size of each of `blobs`, except those that only another node has.
    pub async fn sizes(&self, blobs: Vec<BlobId>) -> Result<HashMap<BlobId, u64>> {
        let local = self.locally(move |store| {
            Ok(Vec::from_iter(blobs.into_iter().map(|blob| (store.size(&blob).ok(), blob))))
        });
        let (mut sizes, mut elsewhere) = (HashMap::new(), Vec::new());
        for (size, blob) in local.await? {
            match size {
                Some(size) => drop(sizes.insert(blob, size)),
                None => elsewhere.push(blob),
            }
        }
        for blobs in elsewhere.chunks(10_000) {
            sizes.extend(self.catalog.uploads.sizes(blobs).await?);
        }
        Ok(sizes)
    }

    /// Gives the disk daemon the registry logins of linked `blobs`, which the shared store lacks.
    pub(crate) async fn learn_logins(&self, blobs: &[BlobId]) -> Result<()> {
        if self.is_clustered() {
            for (link, target) in self.catalog.logins.of::<aenv_disks::RemoteBlob>(blobs).await? {
                self.disks.link(&link, target).await?;
            }
        }
        Ok(())
    }

    /// Lets other nodes reach what a link stands for in the ways that this one does.
    pub async fn share_login(&self, link: &BlobId) -> Result<()> {
        if self.is_clustered()
            && let Some(target) = self.disks.linked(link).await?
        {
            self.catalog.logins.set(link, &target).await?;
        }
        Ok(())
    }
}

/// How long to leave a store alone that has failed so many times in a row.
pub(crate) fn backoff(failures: u32) -> Duration {
    Duration::from_secs(1 << failures.min(6))
}
