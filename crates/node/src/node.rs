//! Starting and stopping a node.

use std::sync::Arc;
use std::time::Duration;

use aenv_catalog::{CatalogError, Garbage};
use aenv_types::{causes, now};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::keyed_lock::KeyedLock;
use crate::metrics::Metrics;
use crate::parts::{Config, Parts};
use crate::pool::Pools;
use crate::sandbox::Tasks;
use crate::storage::{self, Keeper};

/// Retention is counted in hours, so this is prompt enough.
const LOOK_FOR_DUE_EVERY: Duration = Duration::from_secs(30);
const SETTLE_LIMIT: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("cannot read the host's boot id")]
    BootId(#[source] std::io::Error),
    #[error(transparent)]
    Catalog(#[from] CatalogError),
    #[error("cannot prepare the store")]
    Store(#[source] Box<dyn std::error::Error + Send + Sync>),
}

#[derive(Clone, Debug)]
pub struct Node {
    pub(crate) parts: Arc<Parts>,
    pub(crate) tasks: Tasks,
    pub(crate) stopping: CancellationToken,
}

impl Node {
    /// Finishes or undoes what the previous server left half done.
    pub async fn open(config: Config) -> Result<Self, OpenError> {
        let boot_id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id");
        let parts = Arc::new(Parts {
            keeper: Keeper::start(&config),
            boot_id: boot_id.map_err(OpenError::BootId)?.trim().to_owned(),
            builds: crate::build::Builds::default(),
            pools: Pools::default(),
            metrics: Metrics::default(),
            ending: watch::Sender::new(0),
            making: KeyedLock::default(),
            tasks: TaskTracker::new(),
            config,
        });
        forget_lost(&parts).await?;
        storage::recover(&parts).await?;
        let tasks = Tasks::new(Arc::clone(&parts));
        Ok(Self { tasks, parts, stopping: CancellationToken::new() })
    }

    /// Resumes what the last stop paused, and begins the work that nobody asks for.
    pub async fn attend(&self) -> Result<(), CatalogError> {
        self.attend_to_store();
        self.fill_pools();
        self.watch_memory();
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
        for id in self.parts.config.catalog.due_sandboxes(now()).await? {
            drop(self.act_when_due(&id));
        }
        Ok(())
    }

    pub fn volumes(&self) -> &aenv_volumes::Volumes {
        &self.parts.config.volumes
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

    /// Pauses every sandbox, syncs it, and returns how many were lost instead.
    pub async fn stop(&self) -> usize {
        self.stopping.cancel();
        self.parts.pools.close();
        let lost = self.tasks.stop().await;
        self.parts.tasks.close();
        self.parts.tasks.wait().await;
        self.parts.builds.release_leftovers();
        self.parts.keeper.finished().await;
        self.parts.config.jails.unmount();
        lost
    }
}

/// What these leave behind is found with every other blob that nothing holds.
async fn forget_lost(parts: &Parts) -> Result<(), CatalogError> {
    let catalog = &parts.config.catalog;
    for id in catalog.unpaused_sandboxes().await? {
        tracing::warn!(sandbox = %id, "it was lost when the previous server ended without a stop");
        let _ = catalog.remove_sandbox(&id).await?;
        parts.config.volumes.forget(&id);
    }
    Ok(())
}
