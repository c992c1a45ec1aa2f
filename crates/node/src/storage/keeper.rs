//! The storage work that no request waits for: syncing captures, and deleting what nothing holds.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use aenv_catalog::{Garbage, Holder};
use aenv_types::{BlobId, SnapshotId, causes};
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use super::depot::{Depot, Failure, Result};

const RETRY_AFTER: Duration = Duration::from_secs(2);
/// The request that made a capture has yet to let the guest go on and to answer. A sync would hold
/// that up, as it takes a core and the file system's journal.
const SYNC_AFTER: Duration = Duration::from_millis(20);

#[derive(Debug)]
enum Job {
    /// Not before that instant.
    Sync(SnapshotId, Instant),
    Release(Holder),
    Delete(Garbage),
    DeleteIfUnheld(Vec<BlobId>),
    Report(oneshot::Sender<()>),
}

impl Job {
    fn again(&self) -> Option<Self> {
        match self {
            Self::Sync(snapshot, due) => Some(Self::Sync(snapshot.clone(), *due)),
            Self::Release(holder) => Some(Self::Release(holder.clone())),
            Self::DeleteIfUnheld(blobs) => Some(Self::DeleteIfUnheld(blobs.clone())),
            Self::Delete(_) | Self::Report(_) => None,
        }
    }
}

/// Does its jobs in order. One that meets an outage of the database comes round again, and any other
/// that fails is made up for when the server next starts.
#[derive(Clone, Debug)]
pub(crate) struct Keeper {
    jobs: mpsc::UnboundedSender<Job>,
    pub(super) depot: Arc<Depot>,
}

impl Keeper {
    pub fn start(config: &crate::Config) -> Self {
        let (jobs, mut queue) = mpsc::unbounded_channel();
        let depot = Arc::new(Depot::new(config));
        let retries = jobs.downgrade();
        let keeper = Self { jobs, depot: Arc::clone(&depot) };
        tokio::spawn(async move {
            while let Some(job) = queue.recv().await {
                let again = job.again();
                match (run(&depot, job).await, again, retries.upgrade()) {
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
        keeper
    }

    fn send(&self, job: Job) {
        // The worker ends before its senders only when the runtime does.
        let _ = self.jobs.send(job);
    }

    pub fn hold(&self) -> Hold {
        Hold { holder: Holder::work(), keeper: self.clone(), replaced: HashSet::new() }
    }

    pub fn sync(&self, snapshot: SnapshotId) {
        self.depot.note_own(&snapshot);
        self.send(Job::Sync(snapshot, Instant::now() + SYNC_AFTER));
    }

    pub fn delete(&self, garbage: Garbage) {
        self.send(Job::Delete(garbage));
    }

    /// For blobs whose maker has ended, and which may never have reached the catalog.
    pub fn delete_if_unheld(&self, blobs: Vec<BlobId>) {
        self.send(Job::DeleteIfUnheld(blobs));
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
    pub(crate) holder: Holder,
    keeper: Keeper,
    /// The layers that it is known to hold because a capture left them out.
    pub(super) replaced: HashSet<BlobId>,
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.keeper.send(Job::Release(self.holder.clone()));
    }
}

async fn run(depot: &Depot, job: Job) -> Result<()> {
    let garbage = match job {
        Job::Sync(snapshot, due) => {
            tokio::time::sleep_until(due).await;
            return depot.sync(&snapshot).await;
        }
        Job::Release(holder) => depot.catalog.holds.release(&holder).await?,
        Job::Delete(garbage) => garbage,
        Job::DeleteIfUnheld(blobs) => depot.catalog.holds.unheld(blobs).await?,
        Job::Report(sender) => {
            let _ = sender.send(());
            return Ok(());
        }
    };
    depot.delete(garbage).await
}
