//! The storage work that no request waits for: syncing captures, and deleting what nothing holds.

use std::collections::HashSet;
use std::sync::Arc;

use aenv_catalog::{Garbage, Holder};
use aenv_types::{BlobId, SnapshotId, causes};
use tokio::sync::{mpsc, oneshot};

use super::depot::{Depot, Result};

#[derive(Debug)]
enum Job {
    Sync(SnapshotId),
    Release(Holder),
    Delete(Garbage),
    DeleteIfUnheld(Vec<BlobId>),
    Report(oneshot::Sender<()>),
}

/// Does its jobs in order. One that fails is made up for when the server next starts.
#[derive(Clone, Debug)]
pub(crate) struct Keeper {
    jobs: mpsc::UnboundedSender<Job>,
    pub(super) depot: Arc<Depot>,
}

impl Keeper {
    pub fn start(config: &crate::Config) -> Self {
        let (jobs, mut queue) = mpsc::unbounded_channel();
        let depot = Arc::new(Depot::new(config));
        let keeper = Self { jobs, depot: Arc::clone(&depot) };
        tokio::spawn(async move {
            while let Some(job) = queue.recv().await {
                if let Err(error) = run(&depot, job).await {
                    tracing::error!("cannot tidy the store: {}", causes(&error));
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
        self.send(Job::Sync(snapshot));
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
        Job::Sync(snapshot) => return depot.sync(&snapshot).await,
        Job::Release(holder) => depot.catalog.release(&holder).await?,
        Job::Delete(garbage) => garbage,
        Job::DeleteIfUnheld(blobs) => depot.catalog.unheld(blobs).await?,
        Job::Report(sender) => {
            let _ = sender.send(());
            return Ok(());
        }
    };
    depot.delete(garbage).await
}
