//! A blob that is read by chunks, through the cache.

mod ahead;
mod fetch;
mod link;
mod stored;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use aenv_types::BlobId;
use bytes::Bytes;
use parking_lot::Mutex;

use self::ahead::Streams;
use self::fetch::Flight;
pub(crate) use self::link::Link;
pub(crate) use self::stored::Stored;
use crate::cache::{Admission, Cache};
use crate::chunk::{self, BlobKey, CHUNK_BYTES, ChunkKey, Piece, Space, in_memory};
use crate::{Result, mode};

/// The most chunks in one request.
pub(crate) const BATCH: u64 = 64;

/// Each of the chunks asked for. One that is damaged does not spoil its neighbours.
type Chunks = Vec<Result<Bytes>>;

#[derive(Debug)]
pub(crate) enum Origin {
    Stored(Stored),
    Link(Link),
}

#[derive(Debug)]
pub(crate) struct Remote {
    id: BlobId,
    blob: BlobKey,
    pub(crate) size: u64,
    origin: Origin,
    cache: Arc<Cache>,
    /// The chunks on their way. One leaves here only after it has been offered to the cache.
    flights: Mutex<HashMap<u64, Arc<Flight>>>,
    streams: Mutex<Streams>,
}

impl Remote {
    pub(crate) fn new(id: &BlobId, origin: Origin, cache: &Arc<Cache>) -> Arc<Self> {
        let size = match &origin {
            Origin::Stored(stored) => stored.table.size,
            Origin::Link(link) => link.target().size,
        };
        Arc::new(Self {
            id: id.clone(),
            blob: BlobKey::of(id),
            size,
            origin,
            cache: Arc::clone(cache),
            flights: Mutex::default(),
            streams: Mutex::default(),
        })
    }

    pub(crate) fn link(&self) -> Option<&Link> {
        if let Origin::Link(link) = &self.origin { Some(link) } else { None }
    }

    pub(crate) fn chunks(&self) -> Range<u64> {
        chunk::covering(0, self.size)
    }

    pub(crate) fn key(&self, index: u64) -> ChunkKey {
        self.blob.chunk(if self.link().is_some() { Space::Target } else { Space::Data }, index)
    }

    /// Whether the chunk is known to be all zeros. Such a chunk is neither fetched nor cached.
    pub(crate) fn is_zero(&self, index: u64) -> bool {
        matches!(&self.origin, Origin::Stored(stored) if stored.table.is_zero(index))
    }

    pub(crate) fn chunks_with_data(&self) -> u64 {
        match &self.origin {
            Origin::Stored(_) => self.chunks().filter(|&index| !self.is_zero(index)).count() as u64,
            Origin::Link(_) => self.chunks().end,
        }
    }

    pub(crate) fn purge(&self) {
        self.cache.purge(self.blob);
    }

    /// The range must be within the blob, and not empty.
    pub(crate) fn read(self: &Arc<Self>, buffer: &mut [u8], offset: u64) -> Result<()> {
        let length = buffer.len() as u64;
        let chunks = chunk::covering(offset, length);
        // Before reading any, or the caller's second try would count as a second use of those.
        if !mode::current().wait && chunks.end - chunks.start > 1 {
            let here = |index| self.is_zero(index) || self.cache.contains(self.key(index));
            if !chunks.clone().all(here) {
                mode::may_wait(&self.id)?;
            }
        }
        let pieces = chunks.clone().map(|index| Piece::new(index, offset, length));
        let missing: Vec<_> = pieces.filter(|piece| !self.read_cached(piece, buffer)).collect();
        if !missing.is_empty() {
            mode::may_wait(&self.id)?;
        }
        self.cache.hits.add(in_memory(chunks.end - chunks.start) - missing.len());
        // Only a read that starts a chunk can move a stream on.
        let started = offset.div_ceil(CHUNK_BYTES)..chunks.end;
        let ahead =
            (!started.is_empty()).then(|| self.streams.lock().read(started, self.cache.room()));
        let read_ahead = || ahead.into_iter().for_each(|chunks| self.read_ahead(chunks));
        if missing.is_empty() {
            read_ahead();
            return Ok(());
        }
        self.cache.misses.add(missing.len());
        // A chunk that another reader has just fetched is looked for in the cache, but only once.
        let missing = self.read_fetched(missing, buffer, false, read_ahead)?;
        self.read_fetched(missing, buffer, true, || {}).map(drop)
    }

    /// Reads for a peer, which does its own reading ahead. The range must be within the blob.
    pub(crate) fn read_no_further(self: &Arc<Self>, buffer: &mut [u8], offset: u64) -> Result<()> {
        let length = buffer.len() as u64;
        let pieces = chunk::covering(offset, length).map(|index| Piece::new(index, offset, length));
        let missing = self.read_fetched(pieces.collect(), buffer, false, || {})?;
        self.read_fetched(missing, buffer, true, || {}).map(drop)
    }

    fn read_cached(&self, piece: &Piece, buffer: &mut [u8]) -> bool {
        let buffer = &mut buffer[piece.in_buffer.clone()];
        if self.is_zero(piece.index) {
            buffer.fill(0);
            return true;
        }
        self.cache.read(self.key(piece.index), piece.in_chunk.start, buffer)
    }

    /// Returns the pieces that the cache seemed to have and then did not. With `even_cached` there
    /// are none. The bytes come from the request itself, so no cache is too small or too full.
    fn read_fetched(
        self: &Arc<Self>,
        pieces: Vec<Piece>,
        buffer: &mut [u8],
        even_cached: bool,
        meanwhile: impl FnOnce(),
    ) -> Result<Vec<Piece>> {
        let indexes = pieces.iter().map(|piece| piece.index);
        let claim = self.claim(indexes, Admission::Read, even_cached);
        meanwhile();
        let flights = claim.fetch();
        let mut lost = Vec::new();
        for piece in pieces {
            if let Some(flight) = flights.get(&piece.index) {
                let bytes = flight.wait(piece.index)?;
                buffer[piece.in_buffer].copy_from_slice(&bytes[piece.in_chunk.clone()]);
                self.cache.note_read(self.key(piece.index), &piece.in_chunk);
            } else if !self.read_cached(&piece, buffer) {
                lost.push(piece);
            }
        }
        Ok(lost)
    }

    fn read_ahead(self: &Arc<Self>, chunks: Range<u64>) {
        let chunks = chunks.start..chunks.end.min(self.chunks().end);
        if !chunks.is_empty() {
            self.claim(chunks, Admission::Read, false).fetch_in_background();
        }
    }

    /// Brings those of `chunks` that it lacks into the cache.
    pub(crate) fn prefetch(self: &Arc<Self>, chunks: Range<u64>) -> Result<()> {
        let flights = self.claim(chunks, Admission::Wanted, false).fetch();
        flights.iter().try_for_each(|(&index, flight)| flight.wait(index).map(drop))
    }

    fn fetch(&self, chunks: Range<u64>) -> Result<Chunks> {
        match &self.origin {
            Origin::Stored(stored) => stored.fetch(&self.id, chunks),
            Origin::Link(link) => link.fetch(self, chunks),
        }
    }
}

/// Splits `chunks` into pieces of one request each.
pub(crate) fn batches(chunks: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    chunks.clone().step_by(in_memory(BATCH)).map(move |start| start..chunks.end.min(start + BATCH))
}
