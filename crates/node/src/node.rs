//! Starting and stopping a node.

use std::sync::Arc;
use std::time::Duration;

use aenv_catalog::{CatalogError, Garbage};
use aenv_types::{Blame, causes, now};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::guest::Starvation;
use crate::keyed_lock::KeyedLock;
use crate::metrics::Metrics;
use crate::parts::{Config, Parts};
use crate::pool::Pools;
use crate::sandbox::{Inheritance, Tasks};
use crate::storage::{self, Keeper};
use crate::watch::Watch;

/// Retention is counted in hours, so this is prompt enough.
const LOOK_FOR_DUE_EVERY: Duration = Duration::from_secs(30);
const SETTLE_LIMIT: Duration = Duration::from_secs(10);
/// What takes longer than this when the server leaves, the next one finishes or undoes.
const LEAVE_LIMIT: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("cannot read the host's boot id")]
    BootId(#[source] std::io::Error),
    #[error(transparent)]
    Catalog(#[from] CatalogError),
    #[error("cannot prepare the store")]
    Store(#[source] Box<dyn std::error::Error + Send + Sync>),
    #[error("cannot ask the disk daemon what it serves")]
    Disks(#[from] aenv_disks::DisksError),
    #[error("a newer aenv has left sandboxes running (format {0}); only it can pause them")]
    NewerGuests(u64),
}

/// The sandboxes that a stop could not pause.
#[derive(Clone, Copy, Debug)]
pub struct Stopped {
    pub lost: usize,
    /// If there are any, the process must exit without dropping anything, as after [`Node::leave`].
    pub left_running: usize,
}

#[derive(Clone, Debug)]
pub struct Node {
    pub(crate) parts: Arc<Parts>,
    pub(crate) tasks: Tasks,
    pub(crate) stopping: CancellationToken,
}

impl Node {
    /// Takes over what the previous server left running, and finishes or undoes what it left half
    /// done. If this fails, all that was running still is.
    pub async fn open(mut config: Config) -> Result<Self, OpenError> {
        storage::agree_on_modules(&mut config).await.map_err(OpenError::Store)?;
        let boot_id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id");
        let metrics = Metrics::default();
        let parts = Arc::new(Parts {
            keeper: Keeper::start(&config),
            boot_id: boot_id.map_err(OpenError::BootId)?.trim().to_owned(),
            builds: crate::build::Builds::default(),
            pools: Pools::default(),
            starvation: Starvation::watch(config.disks.clone()),
            watch: Watch::new(&config, metrics.clone()),
            metrics,
            ending: watch::Sender::new(0),
            making: KeyedLock::default(),
            stopping: CancellationToken::new(),
            tasks: TaskTracker::new(),
            config,
        });
        let inheritance = Inheritance::survey(&parts).await?;
        storage::recover(&parts).await?;
        let tasks = Tasks::new(Arc::clone(&parts));
        let node = Self { tasks, stopping: parts.stopping.clone(), parts };
        inheritance.take_up(&node).await;
        let watch = Arc::clone(&node.parts.watch);
        tokio::spawn(
            node.stopping.clone().run_until_cancelled_owned(async move { watch.run().await }),
        );
        Ok(node)
    }

    /// Resumes what the last stop paused, and begins the work that nobody asks for.
    pub async fn attend(&self) -> Result<(), CatalogError> {
        self.attend_to_store();
        self.fill_pools();
        self.watch_memory();
        self.forget_what_expires();
        self.follow_teams();
        self.call_webhooks();
        self.queue_due().await?;
        let node = self.clone();
        tokio::spawn(self.stopping.clone().run_until_cancelled_owned(async move {
            loop {
                tokio::time::sleep(LOOK_FOR_DUE_EVERY).await;
                if let Err(error) = node.queue_due().await {
                    tracing::error!("cannot look for expired sandboxes: {}", causes(&error));
                }
            }
        }));
        Ok(())
    }

    async fn queue_due(&self) -> Result<(), CatalogError> {
        for id in self.parts.config.catalog.sandboxes.due(now()).await? {
            drop(self.act_when_due(&id));
        }
        Ok(())
    }

    pub fn volumes(&self) -> &aenv_volumes::Volumes {
        &self.parts.config.volumes
    }

    /// Counts a failed reply.
    pub fn count_failure(&self, blame: Blame) {
        self.parts.metrics.count_failure(blame);
    }

    /// False in a cluster whose nodes share no directory for them.
    pub fn has_volumes(&self) -> bool {
        !self.parts.config.storage.lacks_volumes
    }

    /// Deletes what a change to the catalog has left behind.
    pub fn delete(&self, garbage: Garbage) {
        self.parts.keeper.delete(garbage);
    }

    /// Waits a while for guests that have been ended to give back what they held.
    pub async fn settled(&self) {
        let mut ending = self.parts.ending.subscribe();
        let _ = tokio::time::timeout(SETTLE_LIMIT, ending.wait_for(|count| *count == 0)).await;
    }

    fn take_no_more(&self) {
        self.stopping.cancel();
        self.parts.config.capacity.close();
        self.parts.pools.close();
    }

    /// Lets the commands under way finish. The process must then exit without dropping anything,
    /// which leaves every sandbox running for the next server.
    pub async fn leave(&self) {
        self.take_no_more();
        let finished = async {
            self.tasks.leave().await;
            self.parts.watch.save().await;
            self.settled().await;
        };
        let _ = tokio::time::timeout(LEAVE_LIMIT, finished).await;
    }

    /// Pauses every sandbox that it can, and syncs it.
    pub async fn stop(&self) -> Stopped {
        self.take_no_more();
        let stopped = self.tasks.stop().await;
        let _ = tokio::time::timeout(LEAVE_LIMIT, self.parts.watch.save()).await;
        self.parts.tasks.close();
        if stopped.left_running == 0 {
            self.parts.tasks.wait().await;
        } else {
            self.settled().await;
        }
        self.parts.builds.release_leftovers();
        self.parts.keeper.finished().await;
        self.upload_the_rest().await;
        if stopped.left_running == 0 {
            self.parts.config.jails.unmount();
        }
        stopped
    }
}
