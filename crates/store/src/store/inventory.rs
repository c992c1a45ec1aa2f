//! What the store holds, and whether it is whole.

use std::collections::BTreeMap;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, SystemTime};

use aenv_types::BlobId;
use serde::{Deserialize, Serialize};

use super::Store;
use crate::remote::Stored;
use crate::shared::Shared;
use crate::{Fault, Result, StoreError};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listed {
    pub id: BlobId,
    /// The space that its local file takes, if it has one.
    pub local_bytes: Option<u64>,
    /// Its packed length, if the shared store has it.
    pub stored_bytes: Option<u64>,
    /// The time since the local file or the stored copy was written, whichever is later.
    pub age: Duration,
    /// Whether this process has it open.
    pub open: bool,
}

/// A store's space and traffic. Counts are since it was opened, and include registries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub cache_bytes: u64,
    pub cache_limit: u64,
    /// Reads of remote blobs, counted once for each chunk that they touch.
    pub hits: u64,
    pub misses: u64,
    pub requests: u64,
    pub fetched_bytes: u64,
    /// The bytes that other nodes gave, which `requests` and `fetched_bytes` leave out.
    #[serde(default)]
    pub peer_bytes: u64,
    pub uploaded_bytes: u64,
    /// The space that local blobs take.
    pub local_bytes: u64,
    /// The free space on the filesystem of the local blobs and the cache.
    pub free_bytes: u64,
}

fn space(metadata: &Metadata) -> u64 {
    metadata.blocks() * 512
}

impl Store {
    /// Whether the blob has a local file. [`Store::size`] says why not.
    pub fn contains(&self, id: &BlobId) -> bool {
        self.0.local.metadata(id).is_ok()
    }

    /// The length of the blob's local file.
    pub fn size(&self, id: &BlobId) -> Result<u64> {
        Ok(self.0.local.metadata(id)?.len())
    }

    /// Every local blob, in no particular order.
    pub fn list(&self) -> Result<Vec<BlobId>> {
        self.0.local.list()
    }

    fn local_files(&self) -> Result<Vec<(BlobId, Metadata)>> {
        let find = |id| match self.0.local.metadata(&id) {
            Err(StoreError::Missing(_)) => None,
            metadata => Some(metadata.map(|metadata| (id, metadata))),
        };
        self.list()?.into_iter().filter_map(find).collect()
    }

    /// Every blob, local or stored, by id.
    pub fn list_all(&self) -> Result<Vec<Listed>> {
        self.list_with(self.0.shared.as_deref())
    }

    /// Every local blob, by id. The shared store is not asked.
    pub fn list_local(&self) -> Result<Vec<Listed>> {
        self.list_with(None)
    }

    fn list_with(&self, shared: Option<&Shared>) -> Result<Vec<Listed>> {
        let mut all = BTreeMap::new();
        let mut note = |id: BlobId, local_bytes, stored_bytes, written: SystemTime| {
            let (age, open) =
                (written.elapsed().unwrap_or_default(), self.0.open.get(&id).is_some());
            let new = Listed { id: id.clone(), local_bytes, stored_bytes, age, open };
            let listed = all.entry(id).or_insert(new);
            (listed.stored_bytes, listed.age) = (stored_bytes, listed.age.min(age));
        };
        // Local files first, so that a blob that moves meanwhile is seen twice and not never.
        for (id, file) in self.local_files()? {
            let written = file.modified().unwrap_or_else(|_| SystemTime::now());
            note(id, Some(space(&file)), None, written);
        }
        for (id, object) in shared.map_or(Ok(Vec::new()), Shared::list)? {
            note(id, None, Some(object.size), object.modified);
        }
        Ok(all.into_values().collect())
    }

    /// Measures the store's space and traffic, without a request to the shared store.
    pub fn usage(&self) -> Result<Usage> {
        let (cache, network, root) = (&self.0.cache, &self.0.network, &self.0.local.root);
        let disk = rustix::fs::statvfs(root);
        let disk = disk.map_err(|error| StoreError::directory(root, error.into()))?;
        Ok(Usage {
            cache_bytes: cache.bytes(),
            cache_limit: cache.limit,
            hits: cache.hits.get(),
            misses: cache.misses.get(),
            requests: network.requests.get(),
            fetched_bytes: network.fetched.get(),
            peer_bytes: network.from_peers.get(),
            uploaded_bytes: network.uploaded.get(),
            local_bytes: self.local_files()?.iter().map(|(_, file)| space(file)).sum(),
            free_bytes: disk.f_bavail * disk.f_frsize,
        })
    }

    /// Reads the blob whole, from its local file or else the shared store, and checks it. For a
    /// link it then does so with the registry's blob.
    pub fn verify(&self, id: &BlobId) -> Result<()> {
        if !self.verify_local(id)? {
            let shared = self.0.shared.as_ref().ok_or_else(|| StoreError::Missing(id.clone()))?;
            Stored::fresh(id, shared)?.verify(id)?;
        }
        let blob = self.open_blob(id)?;
        let verified = blob.with_link(|link| link.verify(id)).unwrap_or(Ok(()));
        if verified.as_ref().is_err_and(|error| error.fault() == Some(Fault::Corrupt)) {
            blob.distrust();
        }
        verified
    }

    /// Checks the local file against the checksums that it got when it was synced, and says whether
    /// there is such a file. A blob that has been open since it was written is not checked as it is
    /// read, so whatever copies one should call this.
    pub fn verify_local(&self, id: &BlobId) -> Result<bool> {
        match self.0.local.file(id) {
            Err(StoreError::Missing(_)) => Ok(false),
            file => self.0.local.scan(id, &file?, |_, _| Ok(())).map(|_| true),
        }
    }
}
