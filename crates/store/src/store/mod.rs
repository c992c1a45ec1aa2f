//! The store as a whole: writing, opening and reading blobs, wherever they are.

mod generation;
mod inventory;
mod links;
mod open_blobs;
mod prefetch;
mod serving;
mod trace;
mod upload;

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use aenv_types::{BlobId, MIB};

pub use self::inventory::{Listed, Usage};
use self::open_blobs::OpenBlobs;
pub use self::trace::Trace;
use self::upload::Uploads;
use crate::blob::Source;
use crate::cache::Cache;
use crate::chunk::in_memory;
use crate::envelope::Envelope;
use crate::flight::Flights;
use crate::local::{BlobFile, Local, Reader};
use crate::network::Network;
use crate::page_cache::PageCache;
use crate::remote::{Origin, Remote, Stored};
use crate::shared::{self, Shared};
use crate::{
    Blob, MIN_CACHE_SIZE, OpenError, Result, SharedStore, Staged, Stamp, StoreError, mode,
};

/// The most that [`Store::get`] reads into memory.
const MAX_SMALL: u64 = 256 * MIB;

/// A store. Its calls block, and any number of threads may share it.
#[derive(Clone, Debug)]
pub struct Store(Arc<Parts>);

#[derive(Debug)]
struct Parts {
    local: Local,
    shared: Option<Arc<Shared>>,
    cache: Arc<Cache>,
    network: Arc<Network>,
    pages: Arc<PageCache>,
    open: OpenBlobs,
    opening: Flights<Result<Blob>>,
    uploads: Uploads,
    /// Held to write a link or its login.
    linking: parking_lot::Mutex<()>,
}

impl Store {
    /// Opens the local directory alone, making it if there is none. Any number of processes may.
    pub fn open(dir: &Path) -> Result<Self, OpenError> {
        Self::assemble(Local::open(dir)?, None, 0)
    }

    /// Opens the directory with its cache and shared store, which one process at a time may.
    pub fn open_with(
        dir: &Path,
        shared: Option<&SharedStore>,
        cache_size: u64,
    ) -> Result<Self, OpenError> {
        if cache_size < MIN_CACHE_SIZE {
            return Err(OpenError::CacheSize(cache_size));
        }
        let local = Local::open(dir)?;
        if shared.is_none() {
            shared::refuse_if_recorded(&local)?;
        }
        Self::assemble(local, shared, cache_size)
    }

    fn assemble(
        local: Local,
        shared: Option<&SharedStore>,
        cache_size: u64,
    ) -> Result<Self, OpenError> {
        let (network, pages) = (Arc::new(Network::new()), Arc::new(PageCache::default()));
        let shared = shared.map(|config| Shared::open(config, &local, Arc::clone(&network)));
        let shared = shared.transpose()?.map(Arc::new);
        let dir = local.root.join("cache");
        let cache = Cache::open(&dir, cache_size, Arc::clone(&pages));
        Ok(Self(Arc::new(Parts {
            local,
            shared,
            cache: Arc::new(cache.map_err(|source| OpenError::Io { dir, source })?),
            network,
            pages,
            open: OpenBlobs::default(),
            opening: Flights::default(),
            uploads: Uploads::default(),
            linking: Default::default(),
        })))
    }

    /// Gives links the logins of this Docker configuration too. It must come before any is read.
    pub fn use_registry_logins(&self, logins: Option<std::path::PathBuf>) {
        self.0
            .network
            .registry
            .get_or_init(|| aenv_registry::Client::default().with_logins(logins));
    }

    /// Reaches the shared store by these variables from now on, as after its keys were rotated.
    pub fn use_variables(&self, variables: crate::Variables) -> Result<(), OpenError> {
        self.0.shared.as_ref().map_or(Ok(()), |shared| shared.use_variables(variables))
    }

    /// Fails every request, now and later, and lets another process have the cache.
    pub fn close(&self) {
        self.0.network.stopped.cancel();
        self.0.cache.close();
    }

    /// Starts a blob as an empty file.
    pub fn stage(&self) -> Result<Staged> {
        self.0.local.stage()
    }

    /// Makes a staged file the blob `id`. After a failure it is still staged, and unchanged.
    /// Nothing is flushed until [`Store::sync`].
    pub fn commit(&self, staged: &Staged, id: &BlobId) -> Result<Blob> {
        let file = staged.file().try_clone().map_err(|error| StoreError::io("store", id, error))?;
        let blob = self.local_blob(id, file, |_| Ok(None))?;
        self.0.local.commit(staged, id)?;
        self.0.open.insert(&blob);
        Ok(blob)
    }

    /// Deletes the staged files that dead processes have left.
    pub fn sweep_staging(&self) -> Result<()> {
        self.0.local.sweep_staging()
    }

    /// Stores a small blob with a checksum, atomically, for [`Store::get`].
    pub fn put(&self, id: &BlobId, bytes: &[u8]) -> Result<()> {
        let staged = self.stage()?;
        let written = staged.file().write_all(&Envelope::BYTES.wrap(id, bytes));
        written.map_err(|error| StoreError::io("write", id, error))?;
        self.commit(&staged, id).map(drop)
    }

    /// The bytes given to [`Store::put`].
    pub fn get(&self, id: &BlobId) -> Result<Vec<u8>> {
        let blob = self.open_blob(id)?;
        if blob.size() > MAX_SMALL {
            return Err(StoreError::corrupt(id, "it is too long for a small blob"));
        }
        let mut stored = vec![0; in_memory(blob.size())];
        blob.read(&mut stored, 0)?;
        let bytes = Envelope::BYTES.open(id, &stored);
        Ok(bytes.map_err(|reason| StoreError::corrupt(id, reason))?.to_vec())
    }

    /// Opens a blob for reading by range.
    pub fn open_blob(&self, id: &BlobId) -> Result<Blob> {
        let stamp = self.stamp(id)?;
        if let Some(blob) = self.0.open.get(id).filter(|blob| blob.stamp() == stamp) {
            return Ok(blob);
        }
        let open = || self.0.open.get_or_open(id, stamp, || self.follow(self.open_own(id)?));
        // A flight may be waiting for the network, and its other callers can wait.
        if mode::current().wait { self.0.opening.join(id, open) } else { open() }
    }

    /// The blob's own bytes, also if it is a link.
    fn open_own(&self, id: &BlobId) -> Result<Blob> {
        match (self.0.local.file(id), &self.0.shared) {
            (Err(StoreError::Missing(_)), Some(shared)) => {
                let stored = Stored::open(id, shared, &self.0.cache)?;
                let remote = Remote::new(id, Origin::Stored(stored), &self.0.cache);
                Ok(Blob::new(id, remote.size, Stamp::default(), Source::Remote(remote)))
            }
            (file, _) => self.local_blob(id, file?, |size| self.0.local.checksums(id, size)),
        }
    }

    /// `checksums` gives those of a file of some size.
    fn local_blob(
        &self,
        id: &BlobId,
        file: File,
        checksums: impl FnOnce(u64) -> Result<Option<Vec<u32>>>,
    ) -> Result<Blob> {
        let metadata = file.metadata().map_err(|error| StoreError::io("open", id, error))?;
        let stamp = if self.0.shared.is_some() { Stamp::default() } else { Stamp::of(&metadata) };
        let size = metadata.len();
        let checksums = checksums(size)?.unwrap_or_default();
        let file = BlobFile::new(self.0.local.path(id), file);
        let reader = Reader::new(file, size, checksums, Arc::clone(&self.0.pages));
        Ok(Blob::new(id, size, stamp, Source::Local(reader.into())))
    }

    /// Returns the blob's stamp. With a shared store, success does not show that the blob exists.
    pub fn stamp(&self, id: &BlobId) -> Result<Stamp> {
        if self.0.shared.is_some() {
            return Ok(Stamp::default());
        }
        Ok(Stamp::of(&self.0.local.metadata(id)?))
    }

    /// Drops a blob's local file, if it has one, from the host's page cache.
    pub fn page_out(&self, id: &BlobId) -> std::io::Result<()> {
        let file = match self.0.local.file(id) {
            Err(StoreError::Missing(_)) => return Ok(()),
            file => file?,
        };
        file.sync_data()?;
        Ok(rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed)?)
    }

    /// Makes these blobs survive a loss of power, and gives them checksums.
    pub fn sync(&self, ids: &[BlobId]) -> Result<()> {
        for id in ids {
            let file = self.0.local.file(id);
            if matches!(file, Err(StoreError::Missing(_))) && self.0.shared.is_some() {
                self.open_own(id)?;
                continue;
            }
            let file = file?;
            file.sync_all().map_err(|error| StoreError::io("sync", id, error))?;
            // A full disk must not keep a blob from being synced, uploaded and so freed.
            if let Err(error) = self.0.local.add_sums(id, &file) {
                tracing::warn!("{}", aenv_types::causes(&error));
            }
        }
        self.0.local.sync_names()
    }
}
