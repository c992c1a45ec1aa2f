//! This store as a node of a cluster: who its peers are, and what it gives them.

use aenv_types::BlobId;
use aenv_types::peers::{Membership, Peer, Portion};

use super::Store;
use crate::chunk::{self, BlobKey, CHUNK_BYTES, in_memory};
use crate::peers::STRIPE;
use crate::remote::Stored;
use crate::{CertificateError, Result, StoreError};

impl Store {
    /// Shares the reading of the shared store with the `live` nodes, which may include this one.
    pub fn set_peers(&self, own: Membership, live: Vec<Peer>) -> Result<(), CertificateError> {
        self.0.network.peers.set(own, live)
    }

    /// Reads a portion of a stored blob for another node, which checks it. Links are not followed.
    pub fn serve(&self, id: &BlobId, portion: Portion) -> Result<Vec<u8>> {
        let shared = self.0.shared.as_ref().ok_or(StoreError::NotShared)?;
        let blob = self.open_blob(id)?;
        let Portion::Chunks(chunks) = portion else {
            return Stored::tail(id, shared, &self.0.cache);
        };
        let blob = if blob.with_link(|_| ()).is_some() { self.open_own(id)? } else { blob };
        if chunks.is_empty()
            || chunks.end - chunks.start > STRIPE
            || chunks.end > chunk::covering(0, blob.size()).end
        {
            let reason = format!("it has no stripe with chunks {chunks:?}");
            return Err(StoreError::corrupt(id, reason));
        }
        let start = chunks.start * CHUNK_BYTES;
        let mut bytes = vec![0; in_memory(blob.size().min(chunks.end * CHUNK_BYTES) - start)];
        match blob.remote() {
            Some(remote) => remote.read_no_further(&mut bytes, start)?,
            None => blob.read(&mut bytes, start)?,
        }
        Ok(bytes)
    }

    /// The blobs of which the cache has anything, or that have a login here.
    pub fn cached(&self) -> Result<Vec<BlobId>> {
        let mut ids = self.0.local.list_logins()?;
        ids.extend(self.0.cache.blobs().into_iter().filter_map(BlobKey::id));
        ids.sort_unstable();
        ids.dedup();
        Ok(ids)
    }

    /// Drops blobs from the cache, with their logins.
    pub fn evict(&self, ids: &[BlobId]) -> Result<()> {
        ids.iter().try_for_each(|id| {
            self.0.cache.purge(BlobKey::of(id));
            self.0.local.remove_login(id)
        })
    }
}
