//! A finished blob, open for reading.

use std::collections::BTreeSet;
use std::io;
use std::sync::{Arc, Weak};

use aenv_types::BlobId;
use parking_lot::{Mutex, RwLock};

use crate::local::Reader;
use crate::remote::{Link, Remote};
use crate::{Result, Stamp, StoreError, chunk};

/// The chunks that have been read.
pub(crate) type Recording = Mutex<BTreeSet<u64>>;

/// A blob's plain bytes, or for a link those of its target. A clone is the same open blob.
///
/// After an upload it reads the same bytes from the cache and the shared store. It may be
/// unreadable once the blob has been removed.
#[derive(Clone, Debug)]
pub struct Blob(pub(crate) Arc<Opened>);

#[derive(Clone, Debug)]
pub(crate) enum Source {
    Local(Arc<Reader>),
    Remote(Arc<Remote>),
}

#[derive(Debug)]
pub(crate) struct Opened {
    id: BlobId,
    size: u64,
    stamp: Stamp,
    /// This lock is never held across I/O.
    state: RwLock<State>,
}

#[derive(Debug)]
struct State {
    source: Source,
    recordings: Vec<Weak<Recording>>,
}

impl Blob {
    pub(crate) fn new(id: &BlobId, size: u64, stamp: Stamp, source: Source) -> Self {
        let state = RwLock::new(State { source, recordings: Vec::new() });
        Self(Arc::new(Opened { id: id.clone(), size, stamp, state }))
    }

    pub fn id(&self) -> &BlobId {
        &self.0.id
    }

    pub fn size(&self) -> u64 {
        self.0.size
    }

    /// The stamp that the blob had when it was opened.
    pub fn stamp(&self) -> Stamp {
        self.0.stamp
    }

    /// Fills all of `buffer`, or fails with a [`StoreError`] that names the blob.
    pub fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        Ok(self.read(buffer, offset)?)
    }

    pub(crate) fn read(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        let length = buffer.len() as u64;
        if offset.checked_add(length).is_none_or(|end| end > self.size()) {
            let reason = format!("{length} bytes at {offset} pass its end, so it may be truncated");
            return Err(StoreError::corrupt(self.id(), reason));
        }
        if length == 0 {
            return Ok(());
        }
        let source = {
            let state = self.0.state.read();
            for recording in state.recordings.iter().filter_map(Weak::upgrade) {
                recording.lock().extend(chunk::covering(offset, length));
            }
            state.source.clone()
        };
        match source {
            // An upload may have taken the file away before the reader could open it again.
            Source::Local(reader) => reader
                .read(self.id(), buffer, offset)
                .or_else(|error| self.remote().ok_or(error)?.read(buffer, offset)),
            Source::Remote(remote) => remote.read(buffer, offset),
        }
    }

    /// Tells the store that a reader found the bytes wrong. A range from a registry has no
    /// checksum, so a link's chunks are dropped from the cache, to be fetched again.
    pub fn distrust(&self) {
        if let Some(remote) = self.remote().filter(|remote| remote.link().is_some()) {
            remote.purge();
        }
    }

    pub(crate) fn remote(&self) -> Option<Arc<Remote>> {
        match &self.0.state.read().source {
            Source::Local(_) => None,
            Source::Remote(remote) => Some(Arc::clone(remote)),
        }
    }

    pub(crate) fn with_link<T>(&self, visit: impl FnOnce(&Link) -> T) -> Option<T> {
        self.remote()?.link().map(visit)
    }

    /// Makes later reads go to `remote`, which has the same bytes.
    pub(crate) fn switch(&self, remote: Arc<Remote>) {
        let mut state = self.0.state.write();
        let local = std::mem::replace(&mut state.source, Source::Remote(remote));
        // Closing a deleted file frees its blocks, which readers should not wait for.
        drop(state);
        drop(local);
    }

    pub fn is_traced(&self) -> bool {
        self.0.state.read().recordings.iter().any(|recording| recording.strong_count() > 0)
    }

    /// Notes the chunks that are read for as long as the result is kept.
    pub(crate) fn record(&self) -> Arc<Recording> {
        let (recording, mut state) = (Arc::default(), self.0.state.write());
        state.recordings.retain(|recording| recording.strong_count() > 0);
        state.recordings.push(Arc::downgrade(&recording));
        recording
    }
}
