//! A blob in a registry.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use aenv_registry::{Fetched, RegistryError, RemoteBlob, Whole};
use aenv_types::{BlobId, causes};
use bytes::{Bytes, BytesMut};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use super::{Chunks, Remote, batches};
use crate::cache::Admission;
use crate::chunk::{self, CHUNK, CHUNK_BYTES};
use crate::network::Network;
use crate::{Fault, Result, StoreError};

#[derive(Debug)]
pub(crate) struct Link {
    /// Its logins and repositories can change, and its bytes cannot.
    target: Mutex<Arc<RemoteBlob>>,
    network: Arc<Network>,
    ignores_range: AtomicBool,
    /// Held for a download from the first byte, so that there is one at a time.
    download: Mutex<()>,
}

impl Link {
    pub(crate) fn new(target: RemoteBlob, network: &Arc<Network>) -> Self {
        Self {
            target: Mutex::new(target.into()),
            network: Arc::clone(network),
            ignores_range: false.into(),
            download: Mutex::default(),
        }
    }

    pub(crate) fn target(&self) -> Arc<RemoteBlob> {
        Arc::clone(&self.target.lock())
    }

    pub(crate) fn set_target(&self, target: RemoteBlob) {
        *self.target.lock() = target.into();
    }

    fn ask<T>(
        &self,
        id: &BlobId,
        request: impl Future<Output = Result<T, RegistryError>>,
    ) -> Result<T> {
        let (fault, reason) = match self.network.block_on(request) {
            Ok(Ok(answer)) => return Ok(answer),
            Ok(Err(error)) => (fault_of(&error), causes(&error)),
            Err(reason) => (Fault::Unavailable, reason),
        };
        let reason = format!("it stands for {}: {reason}", self.target().digest);
        Err(StoreError::Remote { action: "fetch", id: id.clone(), fault, reason })
    }

    fn request(&self, id: &BlobId, chunks: &Range<u64>) -> Result<Fetched> {
        let target = self.target();
        let range = chunks.start * CHUNK_BYTES..target.size.min(chunks.end * CHUNK_BYTES);
        self.network.requests.add(1);
        let fetched = self.ask(id, self.network.registry().read_range(&target, range))?;
        if let Fetched::Range(bytes) = &fetched {
            self.network.fetched.add(bytes.len());
        }
        Ok(fetched)
    }

    fn next(&self, id: &BlobId, whole: &mut Whole) -> Result<Option<Bytes>> {
        Ok(self.ask(id, whole.next())?.inspect(|bytes| self.network.fetched.add(bytes.len())))
    }

    pub(super) fn fetch(&self, remote: &Remote, chunks: Range<u64>) -> Result<Chunks> {
        loop {
            let guard = self.ignores_range.load(Ordering::Relaxed).then(|| self.download.lock());
            if guard.is_some() {
                let cached = |index| Some(Ok(remote.cache.read_whole(remote.key(index))?.into()));
                if let Some(all) = chunks.clone().map(cached).collect() {
                    return Ok(all);
                }
            }
            let fetched = self.request(&remote.id, &chunks)?;
            self.ignores_range.store(matches!(fetched, Fetched::Whole(_)), Ordering::Relaxed);
            match fetched {
                Fetched::Range(bytes) => {
                    let chunks = bytes.chunks(CHUNK).map(|chunk| Ok(bytes.slice_ref(chunk)));
                    return Ok(chunks.collect());
                }
                Fetched::Whole(whole) => {
                    if let Some(_guard) = guard.or_else(|| self.download.try_lock()) {
                        return self.download(remote, whole, &chunks).inspect_err(|error| {
                            if error.fault() == Some(Fault::Corrupt) {
                                remote.purge();
                            }
                        });
                    }
                }
            }
        }
    }

    /// Caches all of a blob that fits well, and of a larger one what follows `wanted`.
    fn download(&self, remote: &Remote, mut whole: Whole, wanted: &Range<u64>) -> Result<Chunks> {
        let (all, cache) = (remote.chunks(), &remote.cache);
        let (kept, admission) = if all.end <= cache.room() as u64 / 2 {
            (all, Admission::Wanted)
        } else {
            let spare = cache.spare().min(cache.room()) as u64 / 2;
            (wanted.end..all.end.min(wanted.end + spare), Admission::Spare)
        };
        let (mut pending, mut chunks) = (BytesMut::new(), Vec::new());
        for index in 0..kept.end {
            let length = chunk::length(index, remote.size);
            while pending.len() < length {
                let truncated = || StoreError::corrupt(&remote.id, "it is truncated");
                pending
                    .extend_from_slice(&self.next(&remote.id, &mut whole)?.ok_or_else(truncated)?);
            }
            let bytes = pending.split_to(length).freeze();
            if kept.contains(&index) {
                cache.insert(remote.key(index), &bytes, admission);
            }
            if wanted.contains(&index) {
                chunks.push(Ok(bytes));
            }
        }
        Ok(chunks)
    }

    pub(crate) fn verify(&self, id: &BlobId) -> Result<()> {
        let (target, mut hash) = (self.target(), Sha256::new());
        for chunks in batches(chunk::covering(0, target.size)) {
            match self.request(id, &chunks)? {
                Fetched::Range(bytes) => hash.update(bytes),
                // It checks the digest itself.
                Fetched::Whole(mut whole) => {
                    while self.next(id, &mut whole)?.is_some() {}
                    return Ok(());
                }
            }
        }
        let found = aenv_registry::digest::finish(hash);
        if found == target.digest {
            return Ok(());
        }
        Err(StoreError::corrupt(id, format!("the registry has {found} for {}", target.digest)))
    }
}

fn fault_of(error: &RegistryError) -> Fault {
    match error {
        _ if error.is_transient() => Fault::Unavailable,
        _ if error.is_missing() => Fault::Missing,
        RegistryError::Everywhere { own, .. } => fault_of(own),
        RegistryError::Protocol { .. } => Fault::Corrupt,
        _ => Fault::Unavailable,
    }
}
