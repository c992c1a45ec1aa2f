//! The client through which the server calls the disk daemon.

mod connection;
mod export;
mod storage;
mod succession;

use std::io;
use std::path::{Path, PathBuf};

use aenv_store::Fault;
use aenv_types::disturbance::Disturbance;
use aenv_types::{BlobId, Refusable, Time};
use tokio::runtime::Handle;

pub use self::export::Export;
pub use self::storage::Trace;
use self::succession::CurrentPool;
pub use self::succession::Replacer;
use crate::DiskExport;
use crate::protocol::{Kind, Lease, Reply, Request, Starving};

type Result<T, E = DisksError> = std::result::Result<T, E>;

/// A call to the daemon failed.
#[derive(Debug, thiserror::Error)]
pub enum DisksError {
    #[error("cannot reach the disk daemon in {}", run_dir.display())]
    Connect { run_dir: PathBuf, source: io::Error },
    #[error("the disk daemon speaks protocol {daemon}, and this aenv speaks {client}")]
    Version { daemon: u32, client: u32 },
    #[error("lost the connection to the disk daemon")]
    Lost(#[source] io::Error),
    #[error("the disk daemon gave a reply of the wrong kind")]
    Unexpected,
    /// The daemon's own error, with its causes.
    #[error("{0}")]
    Failed(String),
    /// The daemon's own error, where its kind of [`Fault`] is known.
    #[error("{message}")]
    Store { fault: Fault, blob: Option<BlobId>, message: String },
}

impl Refusable for DisksError {
    fn kind(&self) -> aenv_types::Kind {
        match self.fault() {
            Some(Fault::Full) => aenv_types::Kind::Full,
            Some(Fault::Unavailable) => aenv_types::Kind::Unavailable,
            _ => aenv_types::Kind::Fault,
        }
    }
}

impl DisksError {
    pub fn fault(&self) -> Option<Fault> {
        if let Self::Store { fault, .. } = self { Some(*fault) } else { None }
    }

    /// The blob that the [fault](DisksError::fault) is about.
    pub fn blob(&self) -> Option<&BlobId> {
        if let Self::Store { blob, .. } = self { blob.as_ref() } else { None }
    }
}

/// A handle on the daemon. Calls do not wait for one another, and any may be cancelled.
#[derive(Clone, Debug)]
pub struct Disks {
    pool: CurrentPool,
    runtime: Handle,
}

impl Disks {
    pub async fn connect(run_dir: &Path) -> Result<Self> {
        Ok(Self::connect_replaceable(run_dir).await?.0)
    }

    /// A writable file of `size` bytes over `layers`, bottom first, which the kernel does not
    /// cache. Punching a hole or zeroing a range takes no space. Writes fail at the host's reserve.
    pub async fn drive(&self, layers: &[BlobId], size: u64) -> Result<Export> {
        self.export(Kind::Scratch, layers, size).await
    }

    /// A [drive](Disks::drive) for a VMM. With ublk, its path is a block device's.
    ///
    /// One failed write makes a guest give up its filesystem, so a write for which the host has no
    /// room waits until there is some, or until the drive is [abandoned](Export::abandon).
    pub async fn drive_as(&self, via: DiskExport, layers: &[BlobId], size: u64) -> Result<Export> {
        let kind = if via == DiskExport::Ublk { Kind::Device } else { Kind::Drive };
        self.export(kind, layers, size).await
    }

    /// A read-only file that all users of the same `layers` and `size` share, with its page
    /// cache, for mapping `MAP_PRIVATE`. It opens for writing, refuses writes, and ignores
    /// `fallocate`. It is kept for a while after its last user.
    pub async fn shared(&self, layers: &[BlobId], size: u64) -> Result<Export> {
        self.export(Kind::Shared, layers, size).await
    }

    /// A file for a VMM's changed pages. It is like a [drive](Disks::drive), but stores neither
    /// pages of zeros nor pages equal to what it has already recorded.
    pub async fn recorder(&self, layers: &[BlobId], size: u64) -> Result<Export> {
        self.export(Kind::Recorder, layers, size).await
    }

    /// A read-only directory in which `root` is the root of the ext4 on `layers`. It is empty if
    /// they hold none that can be read. Anybody who is handed it may read every file, and it is
    /// shared as a [shared](Disks::shared) file is.
    pub async fn tree(&self, layers: &[BlobId], size: u64) -> Result<Export> {
        self.export(Kind::Tree, layers, size).await
    }

    /// A [drive](Disks::drive) for a capture to write files on. It may use the reserve as a pause does.
    pub async fn changes(&self, layers: &[BlobId], size: u64) -> Result<Export> {
        self.export(Kind::Changes, layers, size).await
    }

    /// The drives with writes that are waiting for room.
    pub async fn starving(&self) -> Result<Vec<Starving>> {
        match self.pool.now().call(&Request::Starving).await? {
            Reply::Starving(drives) => Ok(drives),
            _ => Err(DisksError::Unexpected),
        }
    }

    /// The reads and writes of all exports that have waited or failed at `since` or later.
    pub async fn disturbances(&self, since: Time) -> Result<Vec<(Lease, Disturbance)>> {
        match self.pool.now().call(&Request::Disturbances(since)).await? {
            Reply::Disturbances(all) => Ok(all),
            _ => Err(DisksError::Unexpected),
        }
    }

    /// Fails with [`Fault::Full`] if no more than the reserve is free.
    pub async fn check_room(&self) -> Result<()> {
        self.command(&Request::CheckRoom).await
    }

    /// Closes the cached layers and unused shared files that involve blobs about to be deleted.
    pub async fn forget(&self, blobs: &[BlobId]) -> Result<()> {
        self.command(&Request::Forget(blobs.to_vec())).await
    }

    /// Ends the daemon and every export. It returns once the files are unmounted.
    pub async fn shutdown(&self) -> Result<()> {
        self.command(&Request::Shutdown).await
    }

    /// Resolves when the daemon that is there now has gone.
    pub async fn closed(&self) {
        self.pool.now().closed().await;
    }

    async fn export(&self, kind: Kind, layers: &[BlobId], size: u64) -> Result<Export> {
        let request = Request::Export { kind, layers: layers.to_vec(), size };
        let disks = self.clone();
        // If the caller goes away the task still gets the export, and dropping it releases it.
        detached(&self.runtime, async move {
            match disks.pool.call_any(&request).await? {
                (Reply::Exported { lease, name }, pool) => {
                    Ok(Export::new(&name, lease, pool, disks.runtime))
                }
                _ => Err(DisksError::Unexpected),
            }
        })
        .await
    }

    async fn command(&self, request: &Request) -> Result<()> {
        match self.pool.call(request).await? {
            Reply::Done => Ok(()),
            _ => Err(DisksError::Unexpected),
        }
    }
}

/// Runs `call` to its end even if the returned future is dropped.
async fn detached<T: Send + 'static>(
    runtime: &Handle,
    call: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    runtime.spawn(call).await.map_err(|error| DisksError::Lost(error.into()))?
}
