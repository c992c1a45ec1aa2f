//! Deleting garbage from the shared store.

use std::collections::BTreeSet;
use std::sync::Arc;

use aenv_types::{BlobId, causes};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::depot::{Depot, Result, backoff};

const BATCH: usize = 1000;

#[derive(Debug, Default)]
pub(super) struct Removals {
    queue: Mutex<Vec<BlobId>>,
    wanted: Notify,
}

impl Removals {
    pub fn add(&self, blobs: Vec<BlobId>) {
        self.queue.lock().extend(blobs);
        self.wanted.notify_one();
    }
}

impl Depot {
    pub async fn remove_forever(self: Arc<Self>) {
        let mut failures = 0;
        loop {
            self.removals.wanted.notified().await;
            let blobs = std::mem::take(&mut *self.removals.queue.lock());
            let Err(error) = self.remove_everywhere(&blobs).await else {
                failures = 0;
                continue;
            };
            failures += 1;
            tracing::warn!("cannot delete from the store, and will try again: {}", causes(&error));
            self.removals.add(blobs);
            tokio::time::sleep(backoff(failures)).await;
        }
    }

    /// The catalog forgets them last, so that the next server finds what this one did not get to.
    pub async fn remove_everywhere(&self, blobs: &[BlobId]) -> Result<()> {
        // MinIO's answer to a request that names an object twice cannot be parsed.
        let blobs = Vec::from_iter(BTreeSet::from_iter(blobs.iter().cloned()));
        for blobs in blobs.chunks(BATCH) {
            self.catalog.sync().await?;
            self.disks.remove(blobs).await?;
            self.catalog.uploads.forget(blobs).await?;
        }
        Ok(())
    }
}
