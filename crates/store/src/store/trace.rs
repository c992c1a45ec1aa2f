//! Recording which chunks of some blobs are read.

use std::ops::Range;
use std::sync::Arc;

use aenv_types::BlobId;
use serde::{Deserialize, Serialize};

use super::Store;
use crate::blob::Recording;
use crate::parallel::gather;
use crate::{Blob, Fault, Result, StoreError};

/// Notes every read of its blobs, by anyone, until it is finished or dropped.
#[derive(Debug)]
pub struct Trace {
    store: Store,
    blobs: Vec<(Blob, Arc<Recording>)>,
}

/// A trace's small blob: for each blob, the first and one past the last chunk of each range.
#[derive(Debug, Serialize, Deserialize)]
enum Saved {
    #[serde(rename = "chunks-1")]
    Chunks(Vec<(BlobId, Vec<(u64, u64)>)>),
}

pub(super) type Ranges = Vec<Range<u64>>;

/// Joins ascending chunks into ranges.
pub(super) fn ranges(chunks: impl Iterator<Item = u64>) -> Ranges {
    let mut ranges = Ranges::new();
    for index in chunks {
        match ranges.last_mut() {
            Some(last) if last.end == index => last.end += 1,
            _ => ranges.push(index..index + 1),
        }
    }
    ranges
}

impl Store {
    /// Starts to record the reads of these blobs. Blobs that are gone are left out.
    pub fn start_trace(&self, ids: &[BlobId]) -> Result<Trace> {
        let blobs = gather(ids, |id| self.open_unless_gone(id))?.into_iter().flatten();
        let blobs = blobs.map(|blob| (blob.clone(), blob.record())).collect();
        Ok(Trace { store: self.clone(), blobs })
    }

    pub(super) fn open_unless_gone(&self, id: &BlobId) -> Result<Option<Blob>> {
        if self.0.open.is_gone(id) {
            return Ok(None);
        }
        match self.open_blob(id) {
            Err(error) if error.fault() == Some(Fault::Missing) => {
                self.0.open.note_gone(id);
                Ok(None)
            }
            blob => blob.map(Some),
        }
    }

    pub(super) fn load_trace(&self, id: &BlobId) -> Result<Vec<(BlobId, Ranges)>> {
        let Saved::Chunks(blobs) = serde_json::from_slice(&self.get(id)?)
            .map_err(|error| StoreError::corrupt(id, format!("it is not a trace: {error}")))?;
        let parse = |ranges: Vec<_>| ranges.into_iter().map(|(start, end)| start..end).collect();
        Ok(blobs.into_iter().map(|(id, ranges)| (id, parse(ranges))).collect())
    }
}

impl Trace {
    pub fn blobs(&self) -> impl Iterator<Item = &Blob> {
        self.blobs.iter().map(|(blob, _)| blob)
    }

    /// Stores what was read as the small blob `into`, for [`Store::prefetch`].
    pub fn finish(self, into: &BlobId) -> Result<()> {
        let blobs = self.blobs.iter().map(|(blob, read)| {
            let ranges = ranges(read.lock().iter().copied());
            (blob.id().clone(), ranges.into_iter().map(|range| (range.start, range.end)).collect())
        });
        let saved = serde_json::to_vec(&Saved::Chunks(blobs.collect()));
        self.store.put(into, &saved.expect("a trace has a JSON form"))
    }
}
