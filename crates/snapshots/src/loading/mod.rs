//! Fetching ahead what a start will read.

mod elsewhere;

use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_disks::Fault;
use aenv_store::{NoRoom, StoreError};
use aenv_types::peers::Call;
use aenv_types::{BlobId, Cached, Kind, MIB, Manifest, Refusable, SnapshotId, causes};
use hashlink::LruCache;
use parking_lot::Mutex;

use crate::error::{Failure, Result};
use crate::levels::Levels;
use crate::peers::{LONG, Peers};
use crate::stores::Stores;

/// What was fetched is taken to be in the cache for this long. Being wrong costs only time.
const TRUSTED_FOR: Duration = Duration::from_secs(60);
/// A guest touches much of what it last wrote, so layers of memory up to this size come whole.
const SMALL_LAYER: u64 = 32 * MIB;
const MOST_OF_SMALL_LAYERS: u64 = 128 * MIB;
/// A larger device state is not kept in memory.
const MOST_DEVICE_BYTES: usize = 1 << 20;

/// Why a snapshot cannot be made ready for a start.
#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error(transparent)]
    NoRoom(#[from] NoRoom),
    #[error("cannot fetch the snapshot")]
    Prefetch(#[source] Failure),
    #[error("cannot read the saved device state")]
    Devices(#[source] Failure),
}

impl Refusable for LoadError {
    fn kind(&self) -> Kind {
        match self {
            Self::NoRoom(error) => error.kind(),
            // The snapshot is held, so its blobs must not have gone.
            Self::Prefetch(Failure::Gone) | Self::Devices(Failure::Gone) => Kind::Fault,
            Self::Prefetch(error) | Self::Devices(error) => error.kind(),
        }
    }
}

#[derive(Clone, Debug)]
struct DeviceState {
    bytes: Arc<[u8]>,
    local: bool,
}

/// Makes snapshots readable on this node, and fetches what their starts will read.
#[derive(Debug)]
pub struct Loader {
    pub(crate) stores: Arc<Stores>,
    peers: Arc<Peers>,
    pub(crate) levels: Arc<Levels>,
    /// When each blob was last fetched ahead.
    fetched: Mutex<LruCache<BlobId, Instant>>,
    devices: Mutex<LruCache<BlobId, DeviceState>>,
    /// The snapshots that can be read here. This spares their starts a query.
    readable: Mutex<LruCache<SnapshotId, ()>>,
    /// The blobs of the latest starts.
    started: Mutex<LruCache<BlobId, ()>>,
}

impl Loader {
    pub(crate) fn new(levels: Arc<Levels>) -> Self {
        Self {
            stores: levels.stores.clone(),
            peers: levels.peers.clone(),
            levels,
            fetched: LruCache::new(8192).into(),
            devices: LruCache::new(128).into(),
            readable: LruCache::new(16_384).into(),
            started: LruCache::new(Cached::MOST_BLOBS).into(),
        }
    }

    /// Obtains a snapshot and fetches ahead. It must come before the snapshot's files are opened.
    pub async fn before_restore(&self, manifest: &Manifest) -> std::result::Result<(), LoadError> {
        self.stores.check_room()?;
        self.obtain(manifest).await.map_err(LoadError::Prefetch)?;
        self.note_start(manifest);
        if self.stores.config.no_prefetch {
            return Ok(());
        }
        let is_due = |blob: &BlobId| {
            self.fetched.lock().get(blob).is_none_or(|at| at.elapsed() > TRUSTED_FOR)
        };
        match self.fetch_ahead(manifest, is_due).await {
            Err(error) if error.is_unavailable() => Err(LoadError::Prefetch(error)),
            // The guest may never read what is wrong, and if it does that read fails by itself.
            Err(error) => {
                tracing::warn!(snapshot = %manifest.id, "cannot prefetch: {}", causes(&error));
                Ok(())
            }
            Ok(()) => Ok(()),
        }
    }

    /// Fills this node's cache with what a start of the snapshot reads, or with all of it.
    pub async fn prefetch_here(&self, manifest: &Manifest, whole: bool) -> Result<()> {
        self.obtain(manifest).await?;
        self.note_start(manifest);
        if whole {
            return Ok(self.stores.disks.warm(&Vec::from_iter(manifest.blobs().cloned())).await?);
        }
        self.fetch_ahead(manifest, |_| true).await
    }

    /// Fetches the template's trace and the small layers of memory, if they are `due`.
    async fn fetch_ahead(&self, manifest: &Manifest, due: impl Fn(&BlobId) -> bool) -> Result<()> {
        let trace = manifest.prefetch.as_ref().filter(|trace| due(trace));
        let memory = manifest.memory.as_ref().filter(|_| self.stores.config.shared.is_some());
        // The bottom layer is the template's, of which the trace has what is needed.
        let layers = memory.iter().flat_map(|memory| memory.layers.iter().skip(1).rev());
        let is_missing = |layer: &&BlobId| due(layer) && !self.stores.store.contains(layer);
        let layers: Vec<_> = layers.filter(is_missing).cloned().collect();
        if trace.is_none() && layers.is_empty() {
            return Ok(());
        }
        let traced = async {
            let Some(trace) = trace else { return Ok(()) };
            Ok::<_, Failure>(self.stores.disks.prefetch(trace).await?)
        };
        // The start asks for it again and reports any failure; this only saves it a round trip.
        let devices = async { self.device_state(&memory?.devices).await.ok() };
        let (traced, small, _) = tokio::join!(traced, self.fetch_small(&layers), devices);
        let outcome = traced.and(small);
        if !outcome.as_ref().is_err_and(Failure::is_unavailable) {
            let mut fetched = self.fetched.lock();
            for blob in layers.into_iter().chain(trace.cloned()) {
                fetched.insert(blob, Instant::now());
            }
        }
        outcome
    }

    async fn fetch_small(&self, layers: &[BlobId]) -> Result<()> {
        if layers.is_empty() {
            return Ok(());
        }
        let (mut small, mut total) = (Vec::new(), 0);
        for (layer, bytes) in self.stores.catalog.uploads.sizes(layers).await? {
            if bytes <= SMALL_LAYER && total + bytes <= MOST_OF_SMALL_LAYERS {
                total += bytes;
                small.push(layer);
            }
        }
        match self.stores.disks.warm(&small).await {
            Err(error) if error.fault() != Some(Fault::Full) => Err(error.into()),
            _ => Ok(()),
        }
    }

    /// Reads a VMM's saved device state, from memory if it was read lately.
    pub async fn device_state(&self, blob: &BlobId) -> Result<Arc<[u8]>> {
        let known = self.devices.lock().get(blob).cloned();
        // Memory must not hide that a blob has been lost.
        if let Some(known) = known.filter(|known| !known.local || self.stores.store.contains(blob))
        {
            return Ok(known.bytes);
        }
        let id = blob.clone();
        let (bytes, local) = match self.stores.locally(move |store| store.get(&id)).await {
            Err(Failure::Store(StoreError::Missing(_))) => {
                (self.stores.disks.read_small(blob).await?, false)
            }
            read => (read?, true),
        };
        let state = DeviceState { bytes: bytes.into(), local };
        if state.bytes.len() <= MOST_DEVICE_BYTES {
            self.devices.lock().insert(blob.clone(), state.clone());
        }
        Ok(state.bytes)
    }

    /// Fills each live node's cache with what a start of the snapshot reads, or with all of it.
    pub async fn prefetch(&self, manifest: &Manifest, whole: bool) -> Result<()> {
        self.prefetch_here(manifest, whole).await?;
        let call = Call::Prefetch { snapshot: manifest.id.clone(), whole };
        self.peers.ask_all(&call, LONG).await?.into_iter().try_for_each(|(_, answer)| answer)
    }
}
