//! Starts the disk daemon, serves its clients, and shuts it down.

mod answers;
mod chains;
mod exports;
mod fence;
mod files;
mod fuse;
mod janitor;
mod process_memory;
mod room;
mod served;
mod socket;
mod transfers;
mod ublk;
mod waits;

use std::fs::{self, TryLockError};
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;

use aenv_store::{OpenError, Store, StoreError};
use aenv_types::causes;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use self::answers::Service;
use self::exports::Exports;
use self::fence::Fence;
use self::fuse::Mount;
use self::janitor::Janitor;
use self::room::Room;
use self::socket::Socket;
use self::transfers::Transfers;
use crate::DaemonConfig;
use crate::protocol::{Reply, encode};
use crate::run_dir::RunDir;

/// The kernel's default ceiling, `fs.nr_open`.
const WANTED_DESCRIPTORS: u64 = 1 << 20;

/// The daemon could not start, or could not end cleanly.
#[derive(Debug, thiserror::Error)]
pub enum DaemonError {
    #[error("cannot set up {}", path.display())]
    RunDir { path: PathBuf, source: io::Error },
    #[error("a disk daemon is already running in {}", .0.display())]
    AlreadyRunning(PathBuf),
    #[error(transparent)]
    Store(#[from] OpenError),
    #[error("cannot delete an earlier daemon's unfinished layers")]
    Sweep(#[source] StoreError),
    #[error("cannot open /dev/fuse")]
    Device(#[source] io::Error),
    #[error("cannot mount FUSE at {}", path.display())]
    Mount { path: PathBuf, source: io::Error },
    #[error("cannot start a thread")]
    Thread(#[source] io::Error),
    #[error("cannot listen for clients")]
    Listen(#[source] io::Error),
    #[error("cannot unmount {}", path.display())]
    Unmount { path: PathBuf, source: io::Error },
}

/// Serves until a client's [`shutdown`](crate::Disks::shutdown) or SIGTERM, then unmounts.
/// It calls `ready` once clients can connect.
pub fn run_daemon(config: &DaemonConfig, ready: impl FnOnce()) -> Result<(), DaemonError> {
    let unusable = |source| DaemonError::RunDir { path: config.run_dir.clone(), source };
    let dir = RunDir::create(&config.run_dir).map_err(unusable)?;
    // Only with the lock is it certain that what is found here is stale.
    dir.try_lock().map_err(|error| match error {
        TryLockError::WouldBlock => DaemonError::AlreadyRunning(config.run_dir.clone()),
        TryLockError::Error(source) => unusable(source),
    })?;
    protect_process();
    let store = Store::open_with(&config.store, config.shared.as_ref(), config.cache_size)?;
    store.use_registry_logins(config.registry_logins.clone());
    store.sweep_staging().map_err(DaemonError::Sweep)?;
    let room = Room::new(config.reserve, &config.store)
        .map_err(|source| OpenError::Io { dir: config.store.clone(), source })?;
    let owner = dir.device_owner().map_err(unusable)?;
    // They only take up numbers, and a host that forbids io_uring must still get its FUSE.
    if let Err(error) = aenv_ublk::remove_all(owner) {
        tracing::warn!("cannot remove an earlier daemon's block devices: {}", causes(&error));
    }

    let mut socket = Socket::bind(dir.socket()).map_err(DaemonError::Listen)?;
    let (janitor, janitor_thread) = Janitor::start().map_err(DaemonError::Thread)?;
    let transfers = Arc::new(Transfers::new().map_err(DaemonError::Thread)?);
    let files = Mount::of_files(dir.mount_point(), janitor.clone(), Arc::clone(&transfers))?;
    let trees = Mount::of_trees(dir.trees(), Arc::clone(&transfers))?;
    let listings = [&files, &trees].map(|mount| mount.listing.clone());
    let exports = Exports::new(store, room, listings, janitor, transfers, owner);
    let service = Arc::new(Service {
        exports: Arc::new(exports),
        fence: Fence::default(),
        config: serde_json::to_value(config).unwrap_or_default(),
    });
    ready();

    let served = socket.serve(&service).map_err(DaemonError::Listen);
    let ended = served.and(files.unmount()).and(trees.unmount());
    let waiting = socket.finish_calls();
    drop((service, janitor_thread));
    // Whoever sees this daemon end may start the next at once.
    let ended = ended.and(dir.unlock().map_err(unusable));
    let reply = ended.as_ref().map_or_else(|error| Reply::Failed(causes(error)), |()| Reply::Done);
    for mut client in waiting {
        // A client that did not stay for the answer does not need it.
        let _ = client.write_all(&encode(&reply));
    }
    ended
}

/// Every guest's disk and memory end with this process, and each guest takes several descriptors.
fn protect_process() {
    if let Err(error) = fs::write("/proc/self/oom_score_adj", "-1000") {
        tracing::warn!("cannot exempt the disk daemon from the OOM killer: {error}");
    }
    let hard = getrlimit(Resource::Nofile).maximum;
    let raise = |limit| setrlimit(Resource::Nofile, Rlimit { current: limit, maximum: limit });
    let wanted = hard.map(|hard| hard.max(WANTED_DESCRIPTORS));
    if let Err(error) = raise(wanted).or_else(|_| raise(hard)) {
        tracing::warn!("cannot raise the disk daemon's limit on open files: {error}");
    }
}
