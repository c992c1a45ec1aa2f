//! What this machine has for running guests. Every guest and every task of a node shares it.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use aenv_catalog::Catalog;
use aenv_cluster::Locks;
use aenv_disks::{DiskExport, Disks};
use aenv_net::Network;
use aenv_services::Services;
use aenv_snapshots::Snapshots;
use aenv_store::{Scratch, Store};
use aenv_types::System;
use aenv_types::agent::Mirrors;
use aenv_types::fleet::Standing;
use aenv_vmm::{Boot, Jails, Runtimes};
use aenv_volumes::Volumes;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::Capacity;
use crate::guest::Starvation;
use crate::metrics::Metrics;
use crate::pool::Pools;
use crate::watch::Watch;

const SETTLE_LIMIT: Duration = Duration::from_secs(10);

/// The parts that a node is built from.
#[derive(Debug)]
pub struct Config {
    pub catalog: Catalog,
    pub store: Store,
    pub disks: Disks,
    pub network: Network,
    pub services: Services,
    pub volumes: Volumes,
    pub runtimes: Runtimes,
    pub jails: Jails,
    pub capacity: Capacity,
    /// The kernel and the initramfs of [`Self::system`].
    pub boot: Boot,
    pub system: System,
    /// The file from which the layer of the system's modules is made when the store lacks it.
    pub modules_image: PathBuf,
    /// The certificate, in PEM, that a guest must trust for headers to be injected.
    pub egress_certificate: String,
    /// The package mirrors, at the addresses that guests use.
    pub mirrors: Mirrors,
    /// The authorities, in PEM, that a guest trusts while it has the mirrors.
    pub mirror_roots: Option<String>,
    /// Where downloads wait to be converted.
    pub scratch: Scratch,
    pub registries: aenv_image::Registries,
    pub storage: aenv_snapshots::Config,
    pub disk_export: DiskExport,
    pub tuning: Tuning,
    /// What the node's lease allows it. Absent on a single machine.
    pub standing: Option<watch::Receiver<Standing>>,
}

/// The operator's choices between speed and memory.
#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// The most that pools may hold. Absent is a tenth of the node's memory.
    pub pool_bytes: Option<u64>,
    /// How long a sandbox with no setting of its own is idle before it sleeps. Zero is never.
    pub idle_seconds: u32,
    /// How long a new sandbox may wait for memory.
    pub admission_wait: Duration,
    /// How long the ends of sandboxes are kept. Absent is for ever.
    pub keep_ends: Option<Duration>,
    /// How long the histories of sandboxes are kept.
    pub keep_history: Option<Duration>,
    /// How long checkpoints with no name are kept, from when their tree has no sandbox.
    pub keep_checkpoints: Option<Duration>,
}

/// The resources from which guests are started.
#[derive(Debug)]
pub struct Host {
    pub config: Config,
    pub snapshots: Snapshots,
    pub(crate) pools: Pools,
    pub(crate) forwards: crate::forwards::Forwards,
    pub(crate) starvation: Starvation,
    pub(crate) watch: Arc<Watch>,
    pub(crate) metrics: Metrics,
    /// How many guests have been ended and have yet to give everything back.
    pub(crate) ending: watch::Sender<usize>,
    pub locks: Arc<Locks>,
    /// Cancelled when the server begins to stop.
    pub stopping: CancellationToken,
    /// Everything that must finish before the node has stopped.
    pub tasks: TaskTracker,
}

impl Host {
    pub(crate) fn catalog(&self) -> &Catalog {
        &self.config.catalog
    }

    /// Spawns background work that is dropped when the server begins to stop.
    pub(crate) fn spawn_until_stop(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(self.stopping.clone().run_until_cancelled_owned(work));
    }

    /// Waits a while for guests that have been ended to give back what they held.
    pub async fn settled(&self) {
        let mut ending = self.ending.subscribe();
        let _ = tokio::time::timeout(SETTLE_LIMIT, ending.wait_for(|count| *count == 0)).await;
    }
}
