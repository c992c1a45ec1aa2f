//! The storage work that no request waits for: syncing captures, and deleting what nothing holds.

mod recover;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use aenv_catalog::{CatalogError, Garbage, Holder};
use aenv_types::{BlobId, Manifest, Memory, SnapshotId, causes};
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use crate::error::Failure;
use crate::levels::Levels;
use crate::loading::Loader;
use crate::merges::{SPAN, substitute};
use crate::stores::Stores;

const RETRY_AFTER: Duration = Duration::from_secs(2);
/// The request that made a capture has yet to let the guest go on and to answer. A sync would hold
/// that up, as it takes a core and the file system's journal.
const SYNC_AFTER: Duration = Duration::from_millis(20);

#[derive(Debug)]
enum Job {
    /// Syncs the snapshot, but not before the instant.
    Sync(SnapshotId, Instant),
    Release(Holder),
    Delete(Garbage),
    DeleteIfUnheld(Vec<BlobId>),
    Report(oneshot::Sender<()>),
}

impl Job {
    /// Returns a copy of the job if it is one that is retried after an outage of the database.
    fn again(&self) -> Option<Self> {
        match self {
            Self::Sync(snapshot, due) => Some(Self::Sync(snapshot.clone(), *due)),
            Self::Release(holder) => Some(Self::Release(holder.clone())),
            Self::DeleteIfUnheld(blobs) => Some(Self::DeleteIfUnheld(blobs.clone())),
            Self::Delete(_) | Self::Report(_) => None,
        }
    }
}

/// Syncs snapshots and deletes garbage, in order. A job that meets an outage of the database is
/// retried, and any other that fails is made up for when the server next starts.
#[derive(Clone, Debug)]
pub struct SyncQueue {
    jobs: mpsc::UnboundedSender<Job>,
    pub(crate) loader: Arc<Loader>,
}

impl SyncQueue {
    pub(crate) fn start(loader: Arc<Loader>) -> Self {
        let (jobs, mut waiting) = mpsc::unbounded_channel::<Job>();
        let (retries, levels) = (jobs.downgrade(), Arc::clone(&loader.levels));
        tokio::spawn(async move {
            while let Some(job) = waiting.recv().await {
                let again = job.again();
                match (run(&levels, job).await, again, retries.upgrade()) {
                    (Err(Failure::Catalog(error)), Some(job), Some(jobs))
                        if error.is_unreachable() =>
                    {
                        tokio::spawn(async move {
                            tokio::time::sleep(RETRY_AFTER).await;
                            jobs.send(job)
                        });
                    }
                    (Err(error), ..) => {
                        tracing::error!("cannot tidy the store: {}", causes(&error))
                    }
                    (Ok(()), ..) => {}
                }
            }
        });
        Self { jobs, loader }
    }

    fn send(&self, job: Job) {
        // The worker ends before its senders only when the runtime does.
        let _ = self.jobs.send(job);
    }

    /// Begins a hold, which has nothing in it yet.
    pub fn hold(&self) -> Hold {
        Hold { holder: Holder::work(), queue: self.clone(), replaced: HashSet::new() }
    }

    /// Has a snapshot that was just recorded synced to the disk.
    pub fn sync(&self, snapshot: SnapshotId) {
        self.loader.note_readable(&snapshot);
        self.send(Job::Sync(snapshot, Instant::now() + SYNC_AFTER));
    }

    /// Deletes what a change to the catalog has left without a holder.
    pub fn delete(&self, garbage: Garbage) {
        self.send(Job::Delete(garbage));
    }

    /// Deletes those of `blobs` that nothing holds. Their maker has ended, maybe before recording.
    pub fn delete_if_unheld(&self, blobs: Vec<BlobId>) {
        self.send(Job::DeleteIfUnheld(blobs));
    }

    /// Records a new snapshot that is no sandbox's capture, puts it in `hold`, and has it synced.
    pub async fn record(&self, manifest: &Manifest, hold: &Hold) -> Result<(), CatalogError> {
        let Stores { catalog, boot_id, .. } = &*self.loader.stores;
        catalog.snapshots.add(manifest, boot_id, &hold.holder).await?;
        self.sync(manifest.id.clone());
        Ok(())
    }

    /// Lists merged layers in place of their spans, in a capture that is yet to be recorded. The
    /// replaced layers are put in `hold`, which is dropped when the guest has ended.
    pub async fn shorten(&self, mut manifest: Manifest, hold: &mut Option<Hold>) -> Manifest {
        if manifest.stacks_mut().all(|stack| stack.len() < SPAN) {
            return manifest;
        }
        let (mut short, mut replaced) = (manifest.clone(), Vec::new());
        {
            let known = self.loader.levels.deleter.merged_spans.lock();
            short.stacks_mut().for_each(|stack| substitute(&known, stack, &mut replaced));
        }
        if let Some(Memory { layers, shared, .. }) = &mut short.memory {
            // What lies below a merged span can still be mapped in common.
            shared.truncate(shared.iter().zip(layers).take_while(|(a, b)| a == b).count());
        }
        replaced.retain(|blob| hold.as_ref().is_none_or(|hold| !hold.replaced.contains(blob)));
        if replaced.is_empty() {
            return short;
        }
        // The guest goes on reading these, and each span's top layer keeps what it was merged into.
        let hold = hold.get_or_insert_with(|| self.hold());
        let holds = &self.loader.stores.catalog.holds;
        if !holds.hold_living(&hold.holder, &replaced).await.unwrap_or(false) {
            return manifest;
        }
        hold.replaced.extend(replaced);
        short
    }

    /// Waits for every job given so far.
    pub async fn finished(&self) {
        let (sender, receiver) = oneshot::channel();
        self.send(Job::Report(sender));
        let _ = receiver.await;
    }
}

/// Keeps snapshots and layers from being deleted while an operation needs them.
#[derive(Debug)]
pub struct Hold {
    pub holder: Holder,
    queue: SyncQueue,
    /// The layers that it is known to hold because a capture left them out.
    replaced: HashSet<BlobId>,
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.queue.send(Job::Release(self.holder.clone()));
    }
}

async fn run(levels: &Levels, job: Job) -> Result<(), Failure> {
    let garbage = match job {
        Job::Sync(snapshot, due) => {
            tokio::time::sleep_until(due).await;
            return levels.sync(&snapshot).await;
        }
        Job::Release(holder) => levels.stores.catalog.holds.release(&holder).await?,
        Job::Delete(garbage) => garbage,
        Job::DeleteIfUnheld(blobs) => levels.stores.catalog.holds.unheld(blobs).await?,
        Job::Report(sender) => {
            let _ = sender.send(());
            return Ok(());
        }
    };
    levels.deleter.delete(garbage).await
}
