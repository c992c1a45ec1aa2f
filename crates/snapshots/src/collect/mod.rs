//! Expiring templates, and sweeping up what the background has missed.

mod strays;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use aenv_disks::Listed;
use aenv_types::peers::Call;
use aenv_types::storage::{Collected, Tally};
use aenv_types::{BlobId, causes, now, random_hex};

use crate::deletion::Deleter;
use crate::error::Result;
use crate::merges::Merger;
use crate::peers::{LONG, Peers};
use crate::queue::SyncQueue;
use crate::stores::Stores;
use crate::uploads::Uploader;

/// How long the files that were sent for a build are kept after their last use.
pub const CONTEXTS_KEPT_FOR: Duration = Duration::from_secs(3600);
/// Expiry is counted in hours and days.
const LOOK_FOR_UNUSED_EVERY: Duration = Duration::from_secs(60);
/// A local blob that nothing holds may be one that its maker is about to record.
const GRACE: Duration = Duration::from_secs(3600);

/// The garbage collector.
#[derive(Debug)]
pub struct Collector {
    pub(crate) stores: Arc<Stores>,
    pub(crate) peers: Arc<Peers>,
    pub(crate) deleter: Arc<Deleter>,
    pub(crate) uploader: Arc<Uploader>,
    pub(crate) merger: Arc<Merger>,
    pub(crate) queue: SyncQueue,
}

impl Collector {
    pub(crate) async fn expire_forever(self: Arc<Self>) {
        loop {
            tokio::time::sleep(LOOK_FOR_UNUSED_EVERY).await;
            if let Err(error) = self.expire_if_due().await {
                tracing::error!("cannot look for what has gone unused: {}", causes(&error));
            }
        }
    }

    /// Expires templates. In a cluster one node a minute does, and finishes dead nodes' deletions.
    async fn expire_if_due(&self) -> Result<()> {
        let catalog = &self.stores.catalog;
        if self.stores.is_clustered() {
            if !catalog.locks.take("expiry", &random_hex::<12>(), LOOK_FOR_UNUSED_EVERY).await? {
                return Ok(());
            }
            self.queue.delete(catalog.contexts.forget(now() - CONTEXTS_KEPT_FOR).await?);
            self.deleter.remove_later(catalog.uploads.abandoned().await?);
            catalog.forget_old_receipts().await?;
        }
        catalog.locks.forget_lapsed().await?;
        self.expire().await.map(drop)
    }

    async fn expire(&self) -> Result<Vec<String>> {
        let (catalog, storage) = (&self.stores.catalog, &self.stores.config);
        let mut expired = Vec::new();
        for (id, name) in catalog.templates.expired(storage.expire_unused_seconds, now()).await? {
            let Some(garbage) = catalog.templates.remove_tags(&id, None).await? else { continue };
            self.queue.delete(garbage);
            let name = name.unwrap_or_else(|| id.into());
            tracing::info!("the template `{name}` went unused, and has expired");
            expired.push(name);
        }
        Ok(expired)
    }

    /// Returns once everything that nothing needs has gone, on every live node and in the shared
    /// store. What a newer catalog may need goes only with `unknown`.
    pub async fn collect(&self, unknown: bool) -> Result<Collected> {
        let expired = self.expire().await?;
        if unknown {
            self.queue.delete(self.stores.catalog.backups.release_kept().await?);
        }
        let mut local = Tally::default();
        // What one node lets go of in the first round, another may have the files of.
        for _ in 0..if self.stores.is_clustered() { 2 } else { 1 } {
            local += self.collect_here().await?;
            for (_, answer) in self.peers.ask_all(&Call::Collect, LONG).await? {
                local += answer?;
            }
        }
        self.withdraw_modules().await?;
        self.deleter.remove_everywhere(&self.stores.catalog.uploads.abandoned().await?).await?;
        let mut collected = self.sweep(self.stores.disks.list().await?, unknown).await?;
        collected.unknown += self.stores.catalog.backups.count_kept().await?;
        collected.local += local;
        Ok(Collected { expired, ..collected })
    }

    /// Does this node's part of a collection, and returns the stray blobs that it has deleted.
    pub async fn collect_here(&self) -> Result<Tally> {
        self.queue.finished().await;
        // A merge holds its span.
        drop(self.merger.busy.lock().await);
        // This ends the uploads of garbage, which could otherwise arrive after the sweep.
        let garbage = self.stores.catalog.holds.unheld(self.uploader.under_way()).await?;
        self.deleter.remove_everywhere(&garbage.0).await?;
        if !self.stores.is_clustered() {
            return Ok(Tally::default());
        }
        self.delete_released().await?;
        self.review_cache().await?;
        Ok(self.sweep(self.stores.disks.list_local().await?, false).await?.local)
    }

    async fn sweep(&self, listed: Vec<Listed>, unknown: bool) -> Result<Collected> {
        // Only what is held is uploaded, and no garbage is held again, so there it needs no grace.
        let is_settled =
            |blob: &Listed| blob.stored_bytes.is_some() || (blob.age > GRACE && !blob.open);
        let listed = listed.into_iter().filter(is_settled);
        let listed: HashMap<_, _> = listed.map(|blob| (blob.id.clone(), blob)).collect();
        let mut garbage = self.stores.catalog.holds.unheld(listed.keys().cloned()).await?.0;
        // A shared store outlives the disks that could tell that the catalog has been restored.
        let recorded: HashMap<_, _> =
            self.stores.catalog.uploads.sizes(&garbage).await?.into_iter().collect();
        let may_be_newer = |blob: &mut BlobId| {
            !unknown && listed[blob].stored_bytes.is_some() && !recorded.contains_key(blob)
        };
        let unknown = garbage.extract_if(.., may_be_newer).count() as u64;
        let tally = |size: fn(&Listed) -> Option<u64>| {
            let sizes = garbage.iter().filter_map(|blob| size(&listed[blob]));
            Tally { blobs: sizes.clone().count() as u64, bytes: sizes.sum() }
        };
        let (local, shared) = (tally(|blob| blob.local_bytes), tally(|blob| blob.stored_bytes));
        self.deleter.remove_everywhere(&garbage).await?;
        Ok(Collected { expired: Vec::new(), local, shared, unknown })
    }

    /// Deletes a single machine's modules from the shared store, as it needs only its local copy.
    async fn withdraw_modules(&self) -> Result<()> {
        if self.stores.is_clustered() {
            return Ok(());
        }
        let Stores { config, catalog, disks, modules, .. } = &*self.stores;
        let _sending = self.uploader.sending_locks.lock(modules.as_str()).await;
        if config.shared.is_some() && catalog.uploads.withdraw(modules).await? {
            catalog.sync().await?;
            disks.remove_stored(std::slice::from_ref(modules)).await?;
        }
        Ok(())
    }
}
