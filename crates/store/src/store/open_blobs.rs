//! The blobs that are open. Each is open once, so an upload or a trace reaches all of its readers.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use aenv_types::BlobId;
use hashlink::LinkedHashSet;
use parking_lot::Mutex;

use crate::blob::Opened;
use crate::{Blob, Result, Stamp};

const MOST_GONE: usize = 4096;

#[derive(Debug, Default)]
pub(super) struct OpenBlobs(Mutex<Known>);

#[derive(Debug, Default)]
struct Known {
    blobs: HashMap<BlobId, Weak<Opened>>,
    /// The size at which `blobs` is next cleared of the closed ones.
    prune_at: usize,
    /// Blobs that traces name and that were found missing, so that no start asks for them again.
    gone: LinkedHashSet<BlobId>,
}

impl Known {
    fn get(&self, id: &BlobId) -> Option<Blob> {
        self.blobs.get(id)?.upgrade().map(Blob)
    }

    fn insert(&mut self, blob: &Blob) {
        self.gone.remove(blob.id());
        self.blobs.insert(blob.id().clone(), Arc::downgrade(&blob.0));
        if self.blobs.len() > self.prune_at {
            self.blobs.retain(|_, blob| blob.strong_count() > 0);
            self.prune_at = 2 * self.blobs.len();
        }
    }
}

impl OpenBlobs {
    pub(super) fn get(&self, id: &BlobId) -> Option<Blob> {
        self.0.lock().get(id)
    }

    pub(super) fn insert(&self, blob: &Blob) {
        self.0.lock().insert(blob);
    }

    /// Of two that open the same blob at once, both get the one that was first.
    pub(super) fn get_or_open(
        &self,
        id: &BlobId,
        stamp: Stamp,
        open: impl FnOnce() -> Result<Blob>,
    ) -> Result<Blob> {
        if let Some(blob) = self.get(id).filter(|blob| blob.stamp() == stamp) {
            return Ok(blob);
        }
        let blob = open()?;
        let mut known = self.0.lock();
        Ok(known.get(id).filter(|first| first.stamp() == blob.stamp()).unwrap_or_else(|| {
            known.insert(&blob);
            blob.clone()
        }))
    }

    pub(super) fn is_gone(&self, id: &BlobId) -> bool {
        self.0.lock().gone.contains(id)
    }

    pub(super) fn note_gone(&self, id: &BlobId) {
        let gone = &mut self.0.lock().gone;
        gone.insert(id.clone());
        if gone.len() > MOST_GONE {
            gone.pop_front();
        }
    }

    pub(super) fn remove(&self, id: &BlobId) {
        self.0.lock().blobs.remove(id);
    }
}
