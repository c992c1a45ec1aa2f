//! Moving blobs to the shared store, and deleting them everywhere.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use aenv_types::BlobId;
use parking_lot::{Condvar, Mutex};

use super::Store;
use crate::cache::Admission;
use crate::chunk::{self, BlobKey, CHUNK, CHUNK_BYTES};
use crate::flight::Flights;
use crate::packed::Packer;
use crate::parallel::in_parallel;
use crate::remote::{Origin, Remote, Stored};
use crate::shared::Shared;
use crate::{Result, StoreError};

const BLOBS_AT_ONCE: usize = 4;

#[derive(Debug, Default)]
pub(super) struct Uploads {
    /// The uploads under way, indexed by whether they keep the local file.
    flights: [Flights<Result<()>>; 2],
    /// The blobs that are being uploaded or removed, each with a flag that cancels the work.
    busy: Mutex<HashMap<BlobId, Arc<AtomicBool>>>,
    ended: Condvar,
}

/// The sole right to upload or remove a blob, until it is dropped.
struct BlobLock<'a> {
    uploads: &'a Uploads,
    id: &'a BlobId,
    cancelled: Arc<AtomicBool>,
}

impl Uploads {
    fn lock<'a>(&'a self, id: &'a BlobId, cancel_others: bool) -> BlobLock<'a> {
        let mut busy = self.busy.lock();
        while let Some(cancelled) = busy.get(id) {
            cancelled.fetch_or(cancel_others, Ordering::Relaxed);
            self.ended.wait(&mut busy);
        }
        BlobLock { uploads: self, id, cancelled: Arc::clone(busy.entry(id.clone()).or_default()) }
    }
}

impl Drop for BlobLock<'_> {
    fn drop(&mut self) {
        self.uploads.busy.lock().remove(self.id);
        self.uploads.ended.notify_all();
    }
}

impl Store {
    /// Returns once the shared store has these blobs. Their local files are then gone, and their
    /// chunks are in the cache as far as that evicts nothing hot.
    pub fn upload(&self, ids: &[BlobId]) -> Result<()> {
        self.upload_all(ids, false)
    }

    /// As [`Store::upload`], but the local files stay, and are what is read.
    pub fn upload_copy(&self, ids: &[BlobId]) -> Result<()> {
        self.upload_all(ids, true)
    }

    fn upload_all(&self, ids: &[BlobId], keep: bool) -> Result<()> {
        let shared = self.0.shared.as_ref().ok_or(StoreError::NotShared)?;
        let flights = &self.0.uploads.flights[usize::from(keep)];
        let upload = |id: &BlobId| flights.join(id, || self.upload_one(shared, id, keep));
        in_parallel(ids, BLOBS_AT_ONCE, upload).map(drop)
    }

    fn upload_one(&self, shared: &Arc<Shared>, id: &BlobId, keep: bool) -> Result<()> {
        let lock = self.0.uploads.lock(id, false);
        let file = match self.0.local.file(id) {
            Err(StoreError::Missing(_)) => return self.open_own(id).map(drop),
            file => file?,
        };
        // Held throughout, so that whoever opens the blob meanwhile is switched with it.
        let blob = self.open_blob(id)?;
        // On a thread of its own, as a thread cannot always raise its priority again.
        let tail = thread::scope(|scope| {
            let thread = thread::Builder::new().name("store-pack".into());
            let packer = thread.spawn_scoped(scope, || {
                self.0.network.lower_priority();
                self.pack(shared, &lock, &file)
            });
            let packer = packer.map_err(|error| StoreError::io("upload", id, error))?;
            packer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })?;
        if keep {
            return Ok(());
        }
        let stored = Stored::uploaded(id, shared, &tail, &self.0.cache)?;
        let remote = Remote::new(id, Origin::Stored(stored), &self.0.cache);
        self.cache_spare(&remote, &file);
        if blob.remote().is_none() {
            blob.switch(remote);
        }
        self.0.local.remove(id)?;
        // A file that was never synced must not come back, torn, and be read in place of the upload.
        self.0.local.sync_names()
    }

    /// Returns the packed form's tail.
    fn pack(&self, shared: &Shared, lock: &BlobLock, file: &File) -> Result<Vec<u8>> {
        let id = lock.id;
        let failed = |error| StoreError::io("pack", id, error);
        shared.put(id, file.metadata().map_err(failed)?.len(), |out| {
            let mut packer = Packer::new(BlobKey::of(id)).map_err(failed)?;
            let mut packed = Vec::new();
            self.0.local.scan(id, file, |plain, checksum| {
                if lock.cancelled.load(Ordering::Relaxed) {
                    return Err(StoreError::Missing(id.clone()));
                }
                packed.clear();
                packer.add(plain, checksum, &mut packed).map_err(failed)?;
                out.write(&packed)
            })?;
            let tail = packer.finish();
            out.write(&tail).map(|()| tail)
        })
    }

    /// Caches the first chunk and then the last ones, as opening a layer reads those.
    fn cache_spare(&self, remote: &Remote, file: &File) {
        let (cache, all, mut buffer) = (&self.0.cache, remote.chunks(), vec![0; CHUNK]);
        let order = all.clone().take(1).chain((1..all.end).rev());
        // Not all of the room, or the last would push out the first and the table.
        let room = cache.spare() * 3 / 4;
        for index in order.filter(|&index| !remote.is_zero(index)).take(room) {
            let bytes = &mut buffer[..chunk::length(index, remote.size)];
            if file.read_exact_at(bytes, index * CHUNK_BYTES).is_err()
                || !cache.insert(remote.key(index), bytes, Admission::Spare)
            {
                return;
            }
        }
    }

    /// Deletes a blob's local file, if it is there. Only [`Store::remove_all`] reaches further.
    pub fn remove(&self, id: &BlobId) -> Result<()> {
        self.0.local.remove(id)?;
        self.0.open.remove(id);
        self.0.local.remove_login(id)
    }

    /// Deletes blobs here, in the cache and in the shared store. It ends their uploads first.
    pub fn remove_all(&self, ids: &[BlobId]) -> Result<()> {
        for id in ids {
            let _lock = self.0.uploads.lock(id, true);
            self.remove(id)?;
        }
        self.remove_stored(ids)
    }

    /// Deletes the copies in the shared store and the cache, and leaves local files.
    pub fn remove_stored(&self, ids: &[BlobId]) -> Result<()> {
        ids.iter().for_each(|id| drop(self.0.uploads.lock(id, true)));
        let deleted = self.0.shared.as_ref().map_or(Ok(()), |shared| shared.delete(ids));
        for id in ids {
            if !self.contains(id) {
                self.0.open.remove(id);
            }
            self.0.cache.purge(BlobKey::of(id));
        }
        deleted
    }
}
