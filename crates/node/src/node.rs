//! Starting and stopping a node.

use std::sync::Arc;
use std::time::Duration;

use aenv_catalog::CatalogError;
use aenv_cluster::Locks;
use aenv_snapshots::{Snapshots, Stores};
use aenv_types::fleet::Report;
use aenv_types::server::{GuestStatus, NodeStatus};
use aenv_types::{Blame, causes, now};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::guest::Starvation;
use crate::host::{Config, Host};
use crate::inspect::Inspector;
use crate::memory::watch_memory;
use crate::metrics::Metrics;
use crate::pool::{PoolFiller, Pools};
use crate::sandbox::{Live, OpenError, Recovery, Sandboxes, Stopped, Tasks};
use crate::variants::Variants;
use crate::watch::Watch;

/// Retention is counted in hours, so this is prompt enough.
const LOOK_FOR_DUE_EVERY: Duration = Duration::from_secs(30);
/// What takes longer than this when the server leaves, the next one finishes or undoes.
const LEAVE_LIMIT: Duration = Duration::from_secs(5);

/// One machine that runs sandboxes.
#[derive(Clone, Debug)]
pub struct Node {
    pub host: Arc<Host>,
    pub sandboxes: Sandboxes,
    pub variants: Variants,
    pub inspector: Inspector,
    pub pools: PoolFiller,
}

impl Node {
    /// Takes over what the previous server left running, and finishes or undoes what it left half
    /// done. If this fails, all that was running still is.
    pub async fn open(mut config: Config) -> Result<Self, OpenError> {
        let boot_id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id");
        let mut stores = Stores {
            config: config.storage.clone(),
            catalog: config.catalog.clone(),
            store: config.store.clone(),
            disks: config.disks.clone(),
            modules: config.system.modules.clone(),
            boot_id: boot_id.map_err(OpenError::BootId)?.trim().to_owned(),
        };
        stores
            .agree_on_modules(&config.boot.kernel, &config.modules_image)
            .await
            .map_err(OpenError::Store)?;
        config.system.modules = stores.modules.clone();
        let (metrics, stopping, tasks) =
            (Metrics::default(), CancellationToken::new(), TaskTracker::new());
        let snapshots = Snapshots::new(stores, config.scratch.dir.clone(), stopping.clone());
        let host = Arc::new(Host {
            snapshots: snapshots.map_err(|error| OpenError::Store(error.into()))?,
            pools: Pools::default(),
            forwards: Default::default(),
            starvation: Starvation::watch(config.disks.clone(), config.scratch.clone()),
            watch: Watch::new(&config, metrics.clone()),
            metrics,
            ending: watch::Sender::new(0),
            locks: Locks::new(config.catalog.clone(), tasks.clone()).into(),
            stopping,
            tasks,
            config,
        });
        let recovery = Recovery::survey(&host).await?;
        host.snapshots.queue.recover(&host.config.modules_image).await.map_err(OpenError::Store)?;
        let node = Self {
            sandboxes: Sandboxes { host: host.clone(), tasks: Tasks::new(host.clone()) },
            variants: Variants { host: host.clone() },
            inspector: Inspector { host: host.clone() },
            pools: PoolFiller { host: host.clone() },
            host,
        };
        recovery.take_over(&node.sandboxes).await;
        let watch = Arc::clone(&node.host.watch);
        tokio::spawn(
            node.host.stopping.clone().run_until_cancelled_owned(async move { watch.run().await }),
        );
        Ok(node)
    }

    /// Resumes what the last stop paused, and starts the background work.
    pub async fn attend(&self) -> Result<(), CatalogError> {
        self.host.snapshots.attend();
        self.pools.begin();
        watch_memory(&self.sandboxes);
        self.sandboxes.follow_teams();
        self.queue_due().await?;
        let node = self.clone();
        tokio::spawn(self.host.stopping.clone().run_until_cancelled_owned(async move {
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
        for id in self.host.catalog().sandboxes.due(now()).await? {
            drop(self.sandboxes.act_when_due(&id));
        }
        Ok(())
    }

    /// Counts a failed reply.
    pub fn count_failure(&self, blame: Blame) {
        self.host.metrics.count_failure(blame);
    }

    fn refuse_new_work(&self) {
        self.host.stopping.cancel();
        self.host.config.capacity.close();
        self.host.pools.close();
    }

    /// Lets the commands under way finish. The process must then exit without dropping anything,
    /// which leaves every sandbox running for the next server.
    pub async fn leave(&self) {
        self.refuse_new_work();
        let finished = async {
            self.sandboxes.tasks.leave().await;
            self.host.watch.save().await;
            self.host.settled().await;
        };
        let _ = tokio::time::timeout(LEAVE_LIMIT, finished).await;
    }

    /// Pauses every sandbox that it can, and syncs it.
    pub async fn stop(&self) -> Stopped {
        self.refuse_new_work();
        let stopped = self.sandboxes.tasks.stop().await;
        let _ = tokio::time::timeout(LEAVE_LIMIT, self.host.watch.save()).await;
        self.host.tasks.close();
        if stopped.left_running == 0 {
            self.host.tasks.wait().await;
        } else {
            self.host.settled().await;
        }

        self.host.snapshots.queue.finished().await;
        self.host.snapshots.uploader.upload_the_rest().await;
        if stopped.left_running == 0 {
            self.host.config.jails.unmount();
        }
        stopped
    }

    /// What the node's memory is spent on.
    pub fn status(&self) -> NodeStatus {
        let capacity = &self.host.config.capacity;
        let describe = |live: Live| GuestStatus {
            sandbox: live.sandbox.id.clone(),
            pid: live.meter.pid(),
            private_memory: live.meter.private_bytes(),
        };
        NodeStatus {
            memory_total: capacity.total,
            memory_free: capacity.free(),
            pressure: capacity.pressure(),
            waiting: capacity.waiting(),
            guests: self.sandboxes.tasks.all_live().into_iter().map(describe).collect(),
            pools: self.host.pools.status(),
        }
    }

    /// Renders the node's metrics for Prometheus.
    pub fn metrics(&self) -> String {
        self.host.metrics.text(&self.status())
    }

    /// What the node says of itself to its cluster.
    pub fn report(&self) -> Report {
        let Config { capacity, runtimes, .. } = &self.host.config;
        let count = |n| u32::try_from(n).unwrap_or(u32::MAX);
        Report {
            version: env!("CARGO_PKG_VERSION").into(),
            platform: runtimes.usual.platform().clone(),
            other_platforms: runtimes.others.iter().map(|it| it.platform().clone()).collect(),
            cpus: count(capacity.cpus() as u64),
            memory_total: capacity.total,
            memory_free: capacity.free(),
            waiting: count(capacity.waiting() as u64),
            room: count(capacity.room()),
            running: count(self.sandboxes.tasks.all_live().len() as u64),
            cached: self.host.snapshots.loader.cached(),
        }
    }
}
