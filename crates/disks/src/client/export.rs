//! A file or device that the daemon serves.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use aenv_types::{BlobId, causes};
use tokio::sync::Mutex;

use super::{Disks, DisksError};
use crate::protocol::{Lease, Reply, Request};

/// A hold on one of the daemon's exports. Dropping it releases that in the background, and
/// deletes what was written since the last seal.
#[derive(Debug)]
pub struct Export {
    path: PathBuf,
    pub(crate) lease: Lease,
    disks: Disks,
    /// Held for the whole of a call, so that a cancelled one cannot take effect after a later one.
    turn: Arc<Mutex<()>>,
    released: bool,
}

impl Export {
    pub(super) fn new(path: PathBuf, lease: Lease, disks: Disks) -> Self {
        Self { path, lease, disks, turn: Arc::default(), released: false }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Seals the top into the store, starts an empty one, and returns all of the export's layers,
    /// bottom first. An untouched top adds no layer. Nothing is synced.
    ///
    /// If this fails or is cancelled nothing is lost: the next call's layers have it all.
    pub async fn seal(&self) -> Result<Vec<BlobId>, DisksError> {
        match self.call(Request::Seal(self.lease.clone())).await? {
            Reply::Sealed(layers) => Ok(layers),
            _ => Err(DisksError::Unexpected),
        }
    }

    /// The same as dropping it, but waits.
    pub async fn release(mut self) -> Result<(), DisksError> {
        self.released = true;
        let (disks, request) = (self.disks.clone(), Request::Release(self.lease.clone()));
        self.disks.detached(async move { disks.command(&request).await }).await
    }

    pub(crate) async fn call(&self, request: Request) -> Result<Reply, DisksError> {
        let turn = Arc::clone(&self.turn).lock_owned().await;
        let pool = Arc::clone(&self.disks.pool);
        let call = async move {
            let _turn = turn;
            pool.call(&request).await
        };
        self.disks.detached(call).await
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        if self.released {
            return;
        }
        let (disks, request) = (self.disks.clone(), Request::Release(self.lease.clone()));
        self.disks.runtime.spawn(async move {
            // A daemon that has gone has released everything, so this is seldom news.
            if let Err(error) = disks.command(&request).await {
                tracing::debug!("cannot release an export: {}", causes(&error));
            }
        });
    }
}
