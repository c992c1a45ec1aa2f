//! The storage work that no request waits for: syncing captures, and deleting what nothing holds.

use std::collections::HashSet;
use std::error::Error;

use aenv_catalog::{Catalog, Garbage, Holder, Level};
use aenv_disks::Disks;
use aenv_store::Store;
use aenv_types::{BlobId, SnapshotId, causes};
use tokio::sync::{mpsc, oneshot};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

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
pub(crate) struct Keeper(mpsc::UnboundedSender<Job>);

impl Keeper {
    pub fn start(config: &crate::Config) -> Self {
        let (catalog, store, disks) =
            (config.catalog.clone(), config.store.clone(), config.disks.clone());
        let (sender, mut jobs) = mpsc::unbounded_channel();
        let worker = Worker { catalog, store, disks };
        tokio::spawn(async move {
            while let Some(job) = jobs.recv().await {
                if let Err(error) = worker.run(job).await {
                    tracing::error!("cannot tidy the store: {}", causes(&*error));
                }
            }
        });
        Self(sender)
    }

    fn send(&self, job: Job) {
        // The worker ends before its senders only when the runtime does.
        let _ = self.0.send(job);
    }

    pub fn hold(&self) -> Hold {
        Hold { holder: Holder::work(), keeper: self.clone() }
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
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.keeper.send(Job::Release(self.holder.clone()));
    }
}

struct Worker {
    catalog: Catalog,
    store: Store,
    disks: Disks,
}

impl Worker {
    async fn run(&self, job: Job) -> Result<()> {
        let garbage = match job {
            Job::Sync(snapshot) => return self.sync(&snapshot).await,
            Job::Release(holder) => self.catalog.release(&holder).await?,
            Job::Delete(garbage) => garbage,
            Job::DeleteIfUnheld(blobs) => self.catalog.unheld(blobs).await?,
            Job::Report(sender) => {
                let _ = sender.send(());
                return Ok(());
            }
        };
        if garbage.0.is_empty() {
            return Ok(());
        }
        // A loss of power must not bring back a record whose blobs have gone.
        self.catalog.sync().await?;
        self.delete(garbage).await
    }

    async fn sync(&self, id: &SnapshotId) -> Result<()> {
        let Some(snapshot) = self.catalog.snapshot(id).await? else { return Ok(()) };
        let mut blobs: HashSet<_> = snapshot.manifest.blobs().cloned().collect();
        if let Some(parent) = &snapshot.manifest.parent
            && let Some(parent) = self.catalog.snapshot(parent).await?
            && parent.level == Level::Synced
        {
            for synced in parent.manifest.blobs() {
                blobs.remove(synced);
            }
        }
        let (store, blobs) = (self.store.clone(), Vec::from_iter(blobs));
        tokio::task::spawn_blocking(move || store.sync(&blobs)).await??;
        let garbage = self.catalog.mark_synced(id).await?;
        self.catalog.sync().await?;
        self.delete(garbage).await
    }

    async fn delete(&self, Garbage(blobs): Garbage) -> Result<()> {
        if blobs.is_empty() {
            return Ok(());
        }
        self.disks.forget(&blobs).await?;
        let store = self.store.clone();
        let remove = move || blobs.iter().try_for_each(|blob| store.remove(blob));
        Ok(tokio::task::spawn_blocking(remove).await??)
    }
}
