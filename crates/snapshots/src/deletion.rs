//! Deleting garbage: at once from this node, and in the background from the shared store.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use aenv_catalog::Garbage;
use aenv_store::Store;
use aenv_types::{BlobId, causes};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::error::Result;
use crate::stores::{Stores, backoff};

const BATCH: usize = 1000;

/// A span and what it was merged into, by the span's top layer.
pub(crate) type MergedSpans = HashMap<BlobId, (Vec<BlobId>, BlobId)>;

/// Deletes blobs, and what this node remembers of them.
#[derive(Debug)]
pub(crate) struct Deleter {
    stores: Arc<Stores>,
    /// The blobs that wait to be deleted from the shared store.
    queue: Mutex<Vec<BlobId>>,
    wanted: Notify,
    pub merged_spans: Mutex<MergedSpans>,
    /// The local blobs that have been seen to be held. Any other may be about to be recorded.
    pub recorded: Mutex<HashSet<BlobId>>,
}

impl Deleter {
    pub fn new(stores: Arc<Stores>) -> Self {
        let (queue, wanted, merged_spans, recorded) = Default::default();
        Self { stores, queue, wanted, merged_spans, recorded }
    }

    /// Has `blobs` deleted from the shared store in the background.
    pub fn remove_later(&self, blobs: Vec<BlobId>) {
        self.queue.lock().extend(blobs);
        self.wanted.notify_one();
    }

    /// Forgets the merged spans whose top layers have gone.
    pub fn forget_spans(&self, garbage: &[BlobId]) {
        let mut spans = self.merged_spans.lock();
        garbage.iter().for_each(|top| drop(spans.remove(top)));
    }

    pub fn note_recorded(&self, blobs: impl IntoIterator<Item = BlobId>) {
        if self.stores.is_clustered() {
            self.recorded.lock().extend(blobs);
        }
    }

    /// Deletes the local copies, and has the shared store's deleted.
    pub async fn delete(&self, Garbage(blobs): Garbage) -> Result<()> {
        if blobs.is_empty() {
            return Ok(());
        }
        self.forget_spans(&blobs);
        // A loss of power must not bring back a record whose blobs have gone.
        self.stores.catalog.sync().await?;
        if self.stores.config.shared.is_none() {
            return Ok(self.stores.disks.remove(&blobs).await?);
        }
        self.stores.disks.forget(&blobs).await?;
        let local = blobs.clone();
        let remove = move |store: &Store| local.iter().try_for_each(|blob| store.remove(blob));
        let removed = self.stores.locally(remove).await;
        self.remove_later(blobs);
        removed
    }

    pub async fn remove_forever(self: Arc<Self>) {
        let mut failures = 0;
        loop {
            self.wanted.notified().await;
            let blobs = std::mem::take(&mut *self.queue.lock());
            let Err(error) = self.remove_everywhere(&blobs).await else {
                failures = 0;
                continue;
            };
            failures += 1;
            tracing::warn!("cannot delete from the store, and will try again: {}", causes(&error));
            self.remove_later(blobs);
            tokio::time::sleep(backoff(failures)).await;
        }
    }

    /// Deletes `blobs` here and in the shared store. The catalog forgets them last, so that the
    /// next server finds what this one did not get to.
    pub async fn remove_everywhere(&self, blobs: &[BlobId]) -> Result<()> {
        // MinIO's answer to a request that names an object twice cannot be parsed.
        let blobs = Vec::from_iter(BTreeSet::from_iter(blobs.iter().cloned()));
        for blobs in blobs.chunks(BATCH) {
            self.stores.catalog.sync().await?;
            self.stores.disks.remove(blobs).await?;
            self.stores.catalog.uploads.forget(blobs).await?;
        }
        Ok(())
    }
}
