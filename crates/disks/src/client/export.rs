//! A file or device that the daemon serves.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aenv_types::{BlobId, MemoryRegion, causes};
use serde::de::DeserializeOwned;
use tokio::runtime::Handle;
use tokio::sync::Mutex;

use super::connection::Pool;
use super::{DisksError, Result, detached};
use crate::process::Call;
use crate::protocol::{Lease, Reply, Request};

/// A hold on one of the daemon's exports. Dropping it releases that in the background, and
/// deletes what was written since the last seal.
#[derive(Debug)]
pub struct Export {
    path: PathBuf,
    lease: Lease,
    /// The connections to the daemon that made the export, and never to a later one.
    pool: Arc<Pool>,
    runtime: Handle,
    /// Held for the whole of a call, so that a cancelled one cannot take effect after a later one.
    order: Arc<Mutex<()>>,
    released: bool,
}

impl Export {
    pub(super) fn new(name: &str, lease: Lease, pool: Arc<Pool>, runtime: Handle) -> Self {
        Self { path: pool.file(name), lease, pool, runtime, order: Arc::default(), released: false }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Returns the id by which a later client finds the export in [`crate::Disks::leases`].
    pub fn lease(&self) -> &Lease {
        &self.lease
    }

    /// Whether its daemon has gone, and with that all that was written since the last seal.
    pub fn is_lost(&self) -> bool {
        self.pool.is_closed()
    }

    /// Resolves when the export [is lost](Self::is_lost).
    pub fn lost(&self) -> impl Future<Output = ()> + Send + use<> {
        let pool = Arc::clone(&self.pool);
        async move { pool.closed().await }
    }

    /// Seals the top into the store, starts an empty one, and returns all of the export's layers,
    /// bottom first. An untouched top adds no layer. Nothing is synced.
    ///
    /// If this fails or is cancelled nothing is lost: the next call's layers have it all.
    pub async fn seal(&self) -> Result<Vec<BlobId>> {
        match self.call(Request::Seal(self.lease.clone())).await? {
            Reply::Sealed(layers) => Ok(layers),
            _ => Err(DisksError::Unexpected),
        }
    }

    /// Fails its writes that wait for room. A VMM that has been killed cannot end before that.
    pub async fn abandon(&self) -> Result<()> {
        // This does not lock `order`, which a seal that waits for those writes may hold.
        self.pool.call(&Request::Abandon(self.lease.clone())).await.map(drop)
    }

    /// Releases the export as dropping it does, but waits for the daemon's answer.
    pub async fn release(mut self) -> Result<()> {
        self.released = true;
        detached(&self.runtime, self.give_back()).await
    }

    /// For a recorder: reads `ranges` of the memory of process `pid`, and records them at the
    /// same offsets, less the pages that its layers above the `mapped` bottom ones have already.
    /// The ranges are offsets from `address`, page-aligned and ascending.
    ///
    /// After a failure some of the pages may have been recorded.
    pub async fn record_process(
        &self,
        pid: u32,
        address: u64,
        ranges: &[Range<u64>],
        mapped: usize,
    ) -> Result<()> {
        // Pairs are less than half as long in JSON, and a capture sends thousands.
        let ranges = ranges.iter().map(|range| (range.start, range.end)).collect();
        self.ask(Call::Record { pid, address, ranges, mapped }).await
    }

    /// For a recorder: writes what it has above its `mapped` bottom layers into process `pid`,
    /// whose `regions` must cover all of the memory.
    pub async fn overlay_process(
        &self,
        pid: u32,
        regions: Vec<MemoryRegion>,
        mapped: usize,
    ) -> Result<()> {
        self.ask(Call::Overlay { pid, regions, mapped }).await
    }

    /// Returns how many bytes [`Export::overlay_process`] would write.
    pub async fn bytes_above(&self, mapped: usize) -> Result<u64> {
        self.ask(Call::MeasureOverlay { mapped }).await
    }

    /// Evicts what was written to the export from the host's page cache, in the background.
    pub async fn page_out(&self) -> Result<()> {
        self.ask(Call::PageOut).await
    }

    async fn ask<T: DeserializeOwned>(&self, call: Call) -> Result<T> {
        match self.call(Request::Process { lease: self.lease.clone(), call }).await? {
            Reply::Process(answer) => {
                serde_json::from_value(answer).map_err(|_| DisksError::Unexpected)
            }
            _ => Err(DisksError::Unexpected),
        }
    }

    /// Asks the daemon to release the export, unless it has gone and so released everything.
    fn give_back(&self) -> impl Future<Output = Result<()>> + use<> {
        let (pool, request) = (Arc::clone(&self.pool), Request::Release(self.lease.clone()));
        async move { if pool.is_closed() { Ok(()) } else { pool.call(&request).await.map(drop) } }
    }

    async fn call(&self, request: Request) -> Result<Reply> {
        let guard = Arc::clone(&self.order).lock_owned().await;
        let pool = Arc::clone(&self.pool);
        let call = async move {
            let _guard = guard;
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
