//! Taking synced snapshots to the shared store.
//!
//! The queue is the catalog's list of snapshots that are synced and not stored. So a restart loses
//! none, and one that is superseded before its turn is never sent.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use aenv_cluster::KeyedLock;
use aenv_types::{BlobId, SnapshotId, causes};
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};

use crate::deletion::Deleter;
use crate::error::{Failure, Result};
use crate::stores::{Stores, backoff};

/// A capture is often followed at once by a resume, which should not share the host with its upload.
const SETTLE: Duration = Duration::from_secs(2);
const PAGE: u32 = 256;
const SNAPSHOTS_AT_ONCE: usize = 4;

/// Whether an upload goes ahead of others.
#[derive(Clone, Copy, Debug)]
pub enum Urgency {
    Background,
    /// A caller is waiting, so it does not queue behind the rest.
    Awaited,
}

/// Uploads snapshots to the shared store.
#[derive(Debug)]
pub struct Uploader {
    stores: Arc<Stores>,
    deleter: Arc<Deleter>,
    wanted: Notify,
    background: Semaphore,
    awaited: Semaphore,
    /// Held while a blob is sent.
    pub(crate) sending_locks: KeyedLock,
    sending: Mutex<HashSet<BlobId>>,
    problem: Mutex<Option<String>>,
}

impl Uploader {
    pub(crate) fn new(stores: Arc<Stores>, deleter: Arc<Deleter>) -> Self {
        Self {
            stores,
            deleter,
            wanted: Notify::new(),
            background: Semaphore::new(4),
            awaited: Semaphore::new(8),
            sending_locks: KeyedLock::default(),
            sending: Mutex::default(),
            problem: Mutex::default(),
        }
    }

    pub(crate) fn wake(&self) {
        self.wanted.notify_one();
    }

    /// Why the last round left something out, if it did.
    pub(crate) fn problem(&self) -> Option<String> {
        self.problem.lock().clone()
    }

    pub fn under_way(&self) -> Vec<BlobId> {
        self.sending.lock().iter().cloned().collect()
    }

    /// Uploads what is left before a cluster's node stops, so that other nodes can go on from it.
    pub async fn upload_the_rest(&self) {
        if self.stores.is_clustered()
            && let Err(error) = self.upload_round().await
        {
            tracing::warn!("some snapshots stay on this node alone: {}", causes(&error));
        }
    }

    pub(crate) async fn upload_forever(self: Arc<Self>) {
        let mut failures = 0;
        loop {
            let failure = self.upload_round().await.err();
            *self.problem.lock() = failure.as_ref().map(|error| causes(error));
            let Some(error) = failure else {
                failures = 0;
                self.wanted.notified().await;
                tokio::time::sleep(SETTLE).await;
                continue;
            };
            failures += 1;
            tracing::warn!("cannot upload, and will try again: {}", causes(&error));
            // One bad blob must not slow the uploads of all the snapshots that come later.
            tokio::select! {
                () = tokio::time::sleep(backoff(failures)) => {}
                () = self.wanted.notified(), if !error.is_unavailable() => {
                    tokio::time::sleep(SETTLE).await;
                }
            }
        }
    }

    /// Goes on past a snapshot that fails, unless the whole store has.
    async fn upload_round(&self) -> Result<()> {
        let (mut after, mut outcome) = (0, Ok(()));
        loop {
            let page = self.stores.catalog.uploads.unstored_snapshots(after, PAGE).await?;
            let is_last = page.len() < PAGE as usize;
            after = page.last().map_or(after, |(position, _)| *position);
            let store =
                |(_, id)| async move { self.store_snapshot(&id, Urgency::Background).await };
            let mut stored = stream::iter(page).map(store).buffer_unordered(SNAPSHOTS_AT_ONCE);
            while let Some(result) = stored.next().await {
                if result.as_ref().is_err_and(Failure::is_unavailable) {
                    return result;
                }
                outcome = outcome.and(result);
            }
            if is_last {
                return outcome;
            }
        }
    }

    /// Makes a synced snapshot stored. Nothing holds it meanwhile, so deleting it waits for nothing.
    pub(crate) async fn store_snapshot(&self, id: &SnapshotId, urgency: Urgency) -> Result<()> {
        loop {
            let blobs = self.stores.catalog.uploads.missing_of(id).await?;
            let sent = join_all(blobs.iter().map(|blob| self.upload(blob, urgency))).await;
            sent.into_iter().collect::<Result<()>>()?;
            if let Some(garbage) = self.stores.catalog.uploads.mark_stored(id).await? {
                return self.deleter.delete(garbage).await;
            }
        }
    }

    /// Sends one blob to the shared store, unless it is there already or has become garbage.
    pub async fn upload(&self, blob: &BlobId, urgency: Urgency) -> Result<()> {
        let _permit = match urgency {
            Urgency::Background => self.background.acquire().await,
            Urgency::Awaited => self.awaited.acquire().await,
        };
        let _only_sender = self.sending_locks.lock(blob.as_str()).await;
        let _sending = Sending::note(self, blob);
        if self.stores.catalog.uploads.has(blob).await? || self.is_garbage(blob).await? {
            return Ok(());
        }
        let bytes = self.stores.store.size(blob).unwrap_or(0);
        let blobs = std::slice::from_ref(blob);
        let sent = if *blob == self.stores.modules {
            self.stores.disks.upload_copy(blobs).await
        } else {
            self.stores.disks.upload(blobs).await
        };
        match sent {
            Ok(()) if self.stores.catalog.uploads.add(blob, bytes).await? => {}
            Err(error) if !self.is_garbage(blob).await? => return Err(error.into()),
            _ => self.deleter.remove_later(vec![blob.clone()]),
        }
        Ok(())
    }

    async fn is_garbage(&self, blob: &BlobId) -> Result<bool> {
        Ok(!self.stores.catalog.holds.unheld([blob.clone()]).await?.0.is_empty())
    }
}

/// Lists a blob as under way until it is dropped.
struct Sending<'a>(&'a Uploader, &'a BlobId);

impl<'a> Sending<'a> {
    fn note(uploader: &'a Uploader, blob: &'a BlobId) -> Self {
        uploader.sending.lock().insert(blob.clone());
        Self(uploader, blob)
    }
}

impl Drop for Sending<'_> {
    fn drop(&mut self) {
        self.0.sending.lock().remove(self.1);
    }
}
