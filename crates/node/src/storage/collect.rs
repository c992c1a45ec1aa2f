//! Expiring templates, and sweeping up what the background has missed.

use std::collections::HashMap;
use std::time::Duration;

use aenv_disks::Listed;
use aenv_types::storage::{Collected, Tally};
use aenv_types::{causes, now};

use super::depot::{Depot, Result};
use crate::Node;

/// Expiry is counted in hours and days.
const LOOK_FOR_UNUSED_EVERY: Duration = Duration::from_secs(60);
/// A local blob that nothing holds may be one that its maker is about to record.
const GRACE: Duration = Duration::from_secs(3600);

impl Node {
    pub(super) async fn expire_forever(self) {
        loop {
            tokio::time::sleep(LOOK_FOR_UNUSED_EVERY).await;
            if let Err(error) = self.expire().await {
                tracing::error!("cannot look for unused templates: {}", causes(&error));
            }
        }
    }

    async fn expire(&self) -> Result<Vec<String>> {
        let crate::Config { catalog, storage, .. } = &self.parts.config;
        let mut expired = Vec::new();
        for (id, name) in catalog.expired_templates(storage.expire_unused_seconds, now()).await? {
            let Some(garbage) = catalog.remove_tags(id.as_str(), None).await? else { continue };
            self.delete(garbage);
            let name = name.unwrap_or_else(|| id.into());
            tracing::info!("the template `{name}` went unused, and has expired");
            expired.push(name);
        }
        Ok(expired)
    }

    /// Returns once everything that nothing needs has gone, here and in the shared store.
    pub async fn collect(&self) -> Result<Collected> {
        let (keeper, depot) = (&self.parts.keeper, &self.parts.keeper.depot);
        let expired = self.expire().await?;

        self.drop_build_cache().await;
        self.settled().await;
        keeper.finished().await;
        // A merge holds its run.
        drop(depot.merges.busy.lock().await);
        // This ends the uploads of garbage, which could otherwise arrive after the sweep.
        depot.remove_everywhere(&depot.catalog.unheld(depot.uploads.under_way()).await?.0).await?;
        Ok(Collected { expired, ..depot.sweep().await? })
    }
}

impl Depot {
    async fn sweep(&self) -> Result<Collected> {
        self.withdraw_modules().await?;
        // Only what is held is uploaded, and no garbage is held again, so there it needs no grace.
        let is_settled =
            |blob: &Listed| blob.stored_bytes.is_some() || (blob.age > GRACE && !blob.open);
        let listed = self.disks.list().await?.into_iter().filter(is_settled);
        let listed: HashMap<_, _> = listed.map(|blob| (blob.id.clone(), blob)).collect();
        let mut garbage = self.catalog.unheld(listed.keys().cloned()).await?.0;
        let tally = |size: fn(&Listed) -> Option<u64>| {
            let sizes = garbage.iter().filter_map(|blob| size(&listed[blob]));
            sizes.fold(Tally::default(), |sum, bytes| Tally {
                blobs: sum.blobs + 1,
                bytes: sum.bytes + bytes,
            })
        };
        let (local, shared) = (tally(|blob| blob.local_bytes), tally(|blob| blob.stored_bytes));
        garbage.extend(self.catalog.abandoned_uploads().await?);
        self.remove_everywhere(&garbage).await?;
        Ok(Collected { expired: Vec::new(), local, shared })
    }

    /// The server itself holds the modules, but needs only its local copy.
    async fn withdraw_modules(&self) -> Result<()> {
        let _turn = self.uploads.turns.lock(self.modules.as_str()).await;
        if self.config.shared.is_some() && self.catalog.withdraw_upload(&self.modules).await? {
            self.catalog.sync().await?;
            self.disks.remove_stored(std::slice::from_ref(&self.modules)).await?;
        }
        Ok(())
    }
}
