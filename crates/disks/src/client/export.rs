//! A file or device that the daemon serves.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use aenv_types::{BlobId, causes};
use tokio::runtime::Handle;
use tokio::sync::Mutex;

use super::connection::Pool;
use super::{DisksError, detached};
use crate::protocol::{Lease, Reply, Request};

/// A hold on one of the daemon's exports. Dropping it releases that in the background, and
/// deletes what was written since the last seal.
#[derive(Debug)]
pub struct Export {
    path: PathBuf,
    pub(crate) lease: Lease,
    /// Its own daemon, and never a later one.
    pool: Arc<Pool>,
    runtime: Handle,
    /// Held for the whole of a call, so that a cancelled one cannot take effect after a later one.
    turn: Arc<Mutex<()>>,
    released: bool,
}

impl Export {
    pub(super) fn new(name: &str, lease: Lease, pool: Arc<Pool>, runtime: Handle) -> Self {
        Self { path: pool.file(name), lease, pool, runtime, turn: Arc::default(), released: false }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// By which a later client finds it in [`Disks::leases`](super::Disks::leases).
    pub fn lease(&self) -> &Lease {
        &self.lease
    }

    /// Whether its daemon has gone, and with that all that was written since the last seal.
    pub fn is_lost(&self) -> bool {
        self.pool.is_closed()
    }

    /// Resolves when it [is lost](Self::is_lost).
    pub fn lost(&self) -> impl Future<Output = ()> + Send + use<> {
        let pool = Arc::clone(&self.pool);
        async move { pool.closed().await }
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

    /// Fails its writes that wait for room. A VMM that has been killed cannot end before that.
    pub async fn abandon(&self) -> Result<(), DisksError> {
        // This does not take the turn, which a seal that waits for those writes may have.
        self.pool.call(&Request::Abandon(self.lease.clone())).await.map(drop)
    }

    /// The same as dropping it, but waits.
    pub async fn release(mut self) -> Result<(), DisksError> {
        self.released = true;
        detached(&self.runtime, self.give_back()).await
    }

    /// A daemon that has gone has released everything.
    fn give_back(&self) -> impl Future<Output = Result<(), DisksError>> + use<> {
        let (pool, request) = (Arc::clone(&self.pool), Request::Release(self.lease.clone()));
        async move { if pool.is_closed() { Ok(()) } else { pool.call(&request).await.map(drop) } }
    }

    pub(crate) async fn call(&self, request: Request) -> Result<Reply, DisksError> {
        let turn = Arc::clone(&self.turn).lock_owned().await;
        let pool = Arc::clone(&self.pool);
        let call = async move {
            let _turn = turn;
            pool.call(&request).await
        };
        detached(&self.runtime, call).await
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        if self.released {
            return;
        }
        let release = self.give_back();
        self.runtime.spawn(async move {
            if let Err(error) = release.await {
                tracing::debug!("cannot release an export: {}", causes(&error));
            }
        });
    }
}
