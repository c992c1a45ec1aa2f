//! Expiring templates, and sweeping up what the background has missed.

use std::collections::HashMap;
use std::time::Duration;

use aenv_disks::Listed;
use aenv_types::peers::PeerCall;
use aenv_types::storage::{Collected, Tally};
use aenv_types::{BlobId, causes, now, random_hex};

use super::depot::{Depot, Result};
use super::fleet::LONG;
use crate::Node;
use crate::build::KEPT_FOR;

/// Expiry is counted in hours and days.
const LOOK_FOR_UNUSED_EVERY: Duration = Duration::from_secs(60);
/// A local blob that nothing holds may be one that its maker is about to record.
const GRACE: Duration = Duration::from_secs(3600);

impl Node {
    pub(super) async fn expire_forever(self) {
        loop {
            tokio::time::sleep(LOOK_FOR_UNUSED_EVERY).await;
            if let Err(error) = self.expire_in_turn().await {
                tracing::error!("cannot look for what has gone unused: {}", causes(&error));
            }
        }
    }

    /// One node a minute does it for a cluster, and finishes what dead nodes had yet to delete.
    async fn expire_in_turn(&self) -> Result<()> {
        let (depot, catalog) = (&self.parts.keeper.depot, &self.parts.config.catalog);
        if depot.is_clustered() {
            if !catalog.locks.take("expiry", &random_hex::<12>(), LOOK_FOR_UNUSED_EVERY).await? {
                return Ok(());
            }
            self.delete(catalog.contexts.forget(now() - KEPT_FOR).await?);
            depot.removals.add(catalog.uploads.abandoned().await?);
            catalog.forget_old_receipts().await?;
        }
        catalog.locks.forget_lapsed().await?;
        self.expire().await.map(drop)
    }

    async fn expire(&self) -> Result<Vec<String>> {
        let crate::Config { catalog, storage, .. } = &self.parts.config;
        let mut expired = Vec::new();
        for (id, name) in catalog.templates.expired(storage.expire_unused_seconds, now()).await? {
            let Some(garbage) = catalog.templates.remove_tags(&id, None).await? else { continue };
            self.delete(garbage);
            let name = name.unwrap_or_else(|| id.into());
            tracing::info!("the template `{name}` went unused, and has expired");
            expired.push(name);
        }
        Ok(expired)
    }

    /// Returns once everything that nothing needs has gone, on every live node and in the shared
    /// store. What a newer catalog may need goes only with `unknown`.
    pub async fn collect(&self, unknown: bool) -> Result<Collected> {
        let (depot, expired) = (&self.parts.keeper.depot, self.expire().await?);
        if unknown {
            self.delete(depot.catalog.backups.release_kept().await?);
        }
        let mut local = Tally::default();
        // What one node lets go of in the first round, another may have the files of.
        for _ in 0..if depot.is_clustered() { 2 } else { 1 } {
            local += self.collect_here().await?;
            for (_, answer) in depot.ask_all(&PeerCall::Collect, LONG).await? {
                local += answer?;
            }
        }
        depot.withdraw_modules().await?;
        depot.remove_everywhere(&depot.catalog.uploads.abandoned().await?).await?;
        let mut collected = depot.sweep(depot.disks.list().await?, unknown).await?;
        collected.unknown += depot.catalog.backups.count_kept().await?;
        collected.local += local;
        Ok(Collected { expired, ..collected })
    }

    /// A node's own part. Gives the strays that it deleted.
    pub(super) async fn collect_here(&self) -> Result<Tally> {
        let (keeper, depot) = (&self.parts.keeper, &self.parts.keeper.depot);
        self.drop_build_cache().await;
        self.settled().await;
        keeper.finished().await;
        // A merge holds its run.
        drop(depot.merges.busy.lock().await);
        // This ends the uploads of garbage, which could otherwise arrive after the sweep.
        depot
            .remove_everywhere(&depot.catalog.holds.unheld(depot.uploads.under_way()).await?.0)
            .await?;
        if !depot.is_clustered() {
            return Ok(Tally::default());
        }
        depot.delete_released().await?;
        depot.review_cache().await?;
        Ok(depot.sweep(depot.disks.list_local().await?, false).await?.local)
    }
}

impl Depot {
    async fn sweep(&self, listed: Vec<Listed>, unknown: bool) -> Result<Collected> {
        // Only what is held is uploaded, and no garbage is held again, so there it needs no grace.
        let is_settled =
            |blob: &Listed| blob.stored_bytes.is_some() || (blob.age > GRACE && !blob.open);
        let listed = listed.into_iter().filter(is_settled);
        let listed: HashMap<_, _> = listed.map(|blob| (blob.id.clone(), blob)).collect();
        let mut garbage = self.catalog.holds.unheld(listed.keys().cloned()).await?.0;
        // A shared store outlives the disks that could tell that the catalog has been restored.
        let recorded: HashMap<_, _> =
            self.catalog.uploads.sizes(&garbage).await?.into_iter().collect();
        let may_be_newer = |blob: &mut BlobId| {
            !unknown && listed[blob].stored_bytes.is_some() && !recorded.contains_key(blob)
        };
        let unknown = garbage.extract_if(.., may_be_newer).count() as u64;
        let tally = |size: fn(&Listed) -> Option<u64>| {
            let sizes = garbage.iter().filter_map(|blob| size(&listed[blob]));
            sizes.fold(Tally::default(), |sum, bytes| Tally {
                blobs: sum.blobs + 1,
                bytes: sum.bytes + bytes,
            })
        };
        let (local, shared) = (tally(|blob| blob.local_bytes), tally(|blob| blob.stored_bytes));
        self.remove_everywhere(&garbage).await?;
        Ok(Collected { expired: Vec::new(), local, shared, unknown })
    }

    /// The server itself holds the modules, but needs only its local copy. A node has none.
    async fn withdraw_modules(&self) -> Result<()> {
        if self.is_clustered() {
            return Ok(());
        }
        let _turn = self.uploads.turns.lock(self.modules.as_str()).await;
        if self.config.shared.is_some() && self.catalog.uploads.withdraw(&self.modules).await? {
            self.catalog.sync().await?;
            self.disks.remove_stored(std::slice::from_ref(&self.modules)).await?;
        }
        Ok(())
    }
}
