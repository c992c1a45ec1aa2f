//! What all of a node's work shares.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use aenv_catalog::Catalog;
use aenv_disks::{DiskExport, Disks};
use aenv_net::Network;
use aenv_services::Services;
use aenv_store::{Scratch, Store};
use aenv_types::System;
use aenv_types::agent::Mirrors;
use aenv_types::fleet::Standing;
use aenv_vmm::{Boot, Jails, Runtime};
use aenv_volumes::Volumes;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::Capacity;
use crate::guest::Starvation;
use crate::keyed_lock::KeyedLock;
use crate::metrics::Metrics;
use crate::pool::Pools;
use crate::storage::{self, Keeper};
use crate::watch::Watch;

/// The parts that a node is built from.
#[derive(Debug)]
pub struct Config {
    pub catalog: Catalog,
    pub store: Store,
    pub disks: Disks,
    pub network: Network,
    pub services: Services,
    pub volumes: Volumes,
    pub runtime: Arc<dyn Runtime>,
    pub jails: Jails,
    pub capacity: Capacity,
    /// The kernel and the initramfs of [`Self::system`].
    pub boot: Boot,
    pub system: System,
    /// The file from which the layer of the system's modules is made when the store lacks it.
    pub modules_image: PathBuf,
    /// The certificate, in PEM, that a guest must trust for headers to be injected.
    pub egress_certificate: String,
    /// As guests see them.
    pub mirrors: Mirrors,
    /// The authorities, in PEM, that a guest trusts while it has the mirrors.
    pub mirror_roots: Option<String>,
    /// Where downloads wait to be converted.
    pub scratch: Scratch,
    pub registries: aenv_image::Registries,
    pub storage: storage::Config,
    pub disk_export: DiskExport,
    pub tuning: Tuning,
    /// Absent on a single machine.
    pub standing: Option<watch::Receiver<Standing>>,
}

/// The operator's choices between speed and memory.
#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// The most that pools may hold. Absent is a tenth of the node's memory.
    pub pool_bytes: Option<u64>,
    /// For sandboxes that do not say. Zero is never.
    pub idle_seconds: u32,
    /// How long a new sandbox may wait for memory.
    pub admission_wait: Duration,
    /// How long the ends of sandboxes are kept. Absent is for ever.
    pub keep_ends: Option<Duration>,
    /// The same for their histories.
    pub keep_history: Option<Duration>,
    /// The same for checkpoints with no name, from when their tree has no sandbox.
    pub keep_checkpoints: Option<Duration>,
}

#[derive(Debug)]
pub(crate) struct Parts {
    pub config: Config,
    pub keeper: Keeper,
    pub builds: crate::build::Builds,
    pub pools: Pools,
    pub starvation: Starvation,
    pub watch: Arc<Watch>,
    pub metrics: Metrics,
    /// How many guests have been ended and have yet to give everything back.
    pub ending: watch::Sender<usize>,
    /// The host's boot id.
    pub boot_id: String,
    /// Keeps two callers from making the same layer or variant at once.
    pub making: KeyedLock,
    /// Is cancelled when the server begins to stop.
    pub stopping: CancellationToken,
    /// Everything that must finish before the node has stopped.
    pub tasks: TaskTracker,
}
