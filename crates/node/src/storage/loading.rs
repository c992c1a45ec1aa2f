//! Fetching ahead what a start will read.

use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_disks::Fault;
use aenv_store::StoreError;
use aenv_types::peers::PeerCall;
use aenv_types::{BlobId, Kind, MIB, Manifest, Refusable, causes};
use hashlink::LruCache;
use parking_lot::Mutex;

use super::depot::{Depot, Failure, Result};
use super::fleet::LONG;
use super::{Hold, NoRoom};
use crate::Node;
use crate::guest::Guest;
use crate::parts::Parts;

/// What was fetched is taken to be in the cache for this long. Being wrong costs only time.
const TRUSTED_FOR: Duration = Duration::from_secs(60);
/// A guest touches much of what it last wrote, so layers of memory up to this size come whole.
const SMALL_LAYER: u64 = 32 * MIB;
const MOST_OF_SMALL_LAYERS: u64 = 128 * MIB;
/// A larger device state is not kept in memory.
const MOST_DEVICE_BYTES: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum RestoreError {
    #[error(transparent)]
    NoRoom(#[from] NoRoom),
    #[error("cannot fetch the snapshot")]
    Prefetch(#[source] Failure),
    #[error("cannot read the saved device state")]
    Devices(#[source] Failure),
}

impl Refusable for RestoreError {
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

#[derive(Debug)]
pub(super) struct Loaded {
    fetched: Mutex<LruCache<BlobId, Instant>>,
    devices: Mutex<LruCache<BlobId, DeviceState>>,
}

impl Default for Loaded {
    fn default() -> Self {
        Self { fetched: LruCache::new(8192).into(), devices: LruCache::new(128).into() }
    }
}

impl Loaded {
    fn is_due(&self, blob: &BlobId) -> bool {
        self.fetched.lock().get(blob).is_none_or(|at| at.elapsed() > TRUSTED_FOR)
    }
}

impl Parts {
    /// Runs before every start, and before the snapshot's files are opened.
    pub(crate) async fn before_restore(
        &self,
        manifest: &Manifest,
    ) -> std::result::Result<(), RestoreError> {
        self.check_room()?;
        let depot = &self.keeper.depot;
        self.obtain(manifest).await.map_err(RestoreError::Prefetch)?;
        depot.note_start(manifest);
        if depot.config.no_prefetch {
            return Ok(());
        }
        match depot.fetch_ahead(manifest, |blob| depot.loaded.is_due(blob)).await {
            Err(error) if error.is_unavailable() => Err(RestoreError::Prefetch(error)),
            // The guest may never read what is wrong, and if it does that read fails by itself.
            Err(error) => {
                tracing::warn!(snapshot = %manifest.id, "cannot prefetch: {}", causes(&error));
                Ok(())
            }
            Ok(()) => Ok(()),
        }
    }

    pub(crate) async fn device_state(
        &self,
        blob: &BlobId,
    ) -> std::result::Result<Vec<u8>, RestoreError> {
        let state = self.keeper.depot.device_state(blob).await;
        state.map(|bytes| bytes.to_vec()).map_err(RestoreError::Devices)
    }
}

impl Depot {
    pub async fn prefetch(&self, manifest: &Manifest, whole: bool) -> Result<()> {
        self.obtain(manifest).await?;
        self.note_start(manifest);
        if whole {
            return Ok(self.disks.warm(&Vec::from_iter(manifest.blobs().cloned())).await?);
        }
        self.fetch_ahead(manifest, |_| true).await
    }

    /// Fetches the template's trace and the small layers of memory, if they are `due`.
    async fn fetch_ahead(&self, manifest: &Manifest, due: impl Fn(&BlobId) -> bool) -> Result<()> {
        let trace = manifest.prefetch.as_ref().filter(|trace| due(trace));
        let memory = manifest.memory.as_ref().filter(|_| self.config.shared.is_some());
        // The bottom layer is the template's, of which the trace has what is needed.
        let layers = memory.iter().flat_map(|memory| memory.layers.iter().skip(1).rev());
        let layers: Vec<_> =
            layers.filter(|layer| due(layer) && !self.store.contains(layer)).cloned().collect();
        if trace.is_none() && layers.is_empty() {
            return Ok(());
        }
        let traced = async {
            let Some(trace) = trace else { return Ok(()) };
            Ok::<_, Failure>(self.disks.prefetch(trace).await?)
        };
        // The start asks for it again and reports any failure; this only saves it a round trip.
        let devices = async { self.device_state(&memory?.devices).await.ok() };
        let (traced, small, _) = tokio::join!(traced, self.fetch_small(&layers), devices);
        let outcome = traced.and(small);
        if !outcome.as_ref().is_err_and(Failure::is_unavailable) {
            let mut fetched = self.loaded.fetched.lock();
            layers
                .into_iter()
                .chain(trace.cloned())
                .for_each(|blob| _ = fetched.insert(blob, Instant::now()));
        }
        outcome
    }

    async fn fetch_small(&self, layers: &[BlobId]) -> Result<()> {
        if layers.is_empty() {
            return Ok(());
        }
        let (mut small, mut total) = (Vec::new(), 0);
        for (layer, bytes) in self.catalog.uploads.sizes(layers).await? {
            if bytes <= SMALL_LAYER && total + bytes <= MOST_OF_SMALL_LAYERS {
                total += bytes;
                small.push(layer);
            }
        }
        match self.disks.warm(&small).await {
            Err(error) if error.fault() != Some(Fault::Full) => Err(error.into()),
            _ => Ok(()),
        }
    }

    pub async fn device_state(&self, blob: &BlobId) -> Result<Arc<[u8]>> {
        let known = self.loaded.devices.lock().get(blob).cloned();
        // Memory must not hide that a blob has been lost.
        if let Some(known) = known.filter(|known| !known.local || self.store.contains(blob)) {
            return Ok(known.bytes);
        }
        let id = blob.clone();
        let (bytes, local) = match self.locally(move |store| store.get(&id)).await {
            Err(Failure::Store(StoreError::Missing(_))) => {
                (self.disks.read_small(blob).await?, false)
            }
            read => (read?, true),
        };
        let state = DeviceState { bytes: bytes.into(), local };
        if state.bytes.len() <= MOST_DEVICE_BYTES {
            self.loaded.devices.lock().insert(blob.clone(), state.clone());
        }
        Ok(state.bytes)
    }
}

impl Node {
    /// Fills each live node's cache with what a start of the snapshot reads, or with all of it.
    pub async fn prefetch(&self, manifest: &Manifest, whole: bool) -> Result<()> {
        let depot = &self.parts.keeper.depot;
        depot.prefetch(manifest, whole).await?;
        let call = PeerCall::Prefetch { snapshot: manifest.id.clone(), whole };
        depot.ask_all(&call, LONG).await?.into_iter().try_for_each(|(_, answer)| answer)
    }

    /// Runs on a template's snapshot before it is recorded.
    pub(crate) async fn record_prefetch(&self, mut manifest: Manifest, hold: &Hold) -> Manifest {
        if !self.can_be_remote(&manifest).await {
            return manifest;
        }
        let layers: Vec<_> = manifest.clone().stacks_mut().flat_map(std::mem::take).collect();
        // What an older trace names is not what the rehearsal needs.
        let inherited = manifest.prefetch.take();
        manifest.prefetch = match self.trace(&manifest, &layers, hold).await {
            Ok(trace) => Some(trace),
            Err(error) => {
                tracing::warn!("cannot record what a template's start reads: {}", causes(&*error));
                inherited
            }
        };
        manifest
    }

    async fn can_be_remote(&self, manifest: &Manifest) -> bool {
        let crate::Config { storage, disks, .. } = &self.parts.config;
        if storage.shared.is_some() {
            return true;
        }
        for layer in &manifest.disk {
            if let Ok(Some(_)) = disks.linked(layer).await {
                return true;
            }
        }
        false
    }

    async fn trace(
        &self,
        manifest: &Manifest,
        layers: &[BlobId],
        hold: &Hold,
    ) -> std::result::Result<BlobId, Box<dyn std::error::Error + Send + Sync>> {
        let (config, blob) = (&self.parts.config, BlobId::random());
        let trace = config.disks.start_trace(layers).await?;
        let rehearsed = self.stopping.run_until_cancelled(Guest::rehearse(&self.parts, manifest));
        rehearsed.await.ok_or("the server is stopping")??;
        config.catalog.holds.hold_blob(&hold.holder, &blob).await?;
        trace.finish(&blob).await?;
        Ok(blob)
    }
}
