//! A layer's tar as a stream: one thread decompresses, one hashes, and the reader writes.

use std::io::{self, BufRead, BufReader, Read};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::{panic, thread};

use sha2::{Digest, Sha256};
use tokio_util::sync::CancellationToken;

use super::ConvertError;
use crate::compression::Compression;
use crate::fetch::Extent;
use crate::{FetchedLayer, Mismatch, digest};

const CHUNK_BYTES: usize = 512 << 10;
/// Enough for decompression to run on through a directory of small files.
const QUEUED_CHUNKS: usize = 32;

/// Gives `consume` the layer's tar, which it must read to the end, and checks the diff id.
pub(super) fn feed(
    layer: FetchedLayer,
    progress: &(dyn Fn(u64) + Sync),
    cancel: &CancellationToken,
    consume: impl FnOnce(Receiver<Vec<u8>>) -> Result<(), ConvertError>,
) -> Result<(), ConvertError> {
    let FetchedLayer { extent, diff_id } = layer;
    let (plain, to_hash) = mpsc::sync_channel(2);
    let (hashed, to_consume) = mpsc::sync_channel(QUEUED_CHUNKS);
    thread::scope(|scope| {
        let decompressor = scope.spawn(move || decompress(extent, &plain, progress, cancel));
        let hasher = scope.spawn(move || hash(to_hash, &hashed));
        let consumed = consume(to_consume);
        // Where this fails the stream just ends, so its error is the cause of the consumer's.
        decompressor.join().unwrap_or_else(|payload| panic::resume_unwind(payload))?;
        consumed?;
        let actual = hasher.join().unwrap_or_else(|payload| panic::resume_unwind(payload));
        if let Some(expected) = diff_id.filter(|expected| *expected != actual) {
            return Err(ConvertError::DiffId(Mismatch::Digest { expected, actual }));
        }
        Ok(())
    })
}

fn decompress(
    extent: Extent,
    output: &SyncSender<Vec<u8>>,
    progress: &dyn Fn(u64),
    cancel: &CancellationToken,
) -> Result<(), ConvertError> {
    let compression = Compression::of(&extent).map_err(ConvertError::Decompress)?;
    let counted = Counted { size: extent.len(), extent, progress };
    let mut decoder = (compression.decode(BufReader::with_capacity(CHUNK_BYTES, counted)))
        .map_err(ConvertError::Decompress)?;
    while !cancel.is_cancelled() {
        let mut chunk = vec![0; CHUNK_BYTES];
        let read = decoder.read(&mut chunk).map_err(ConvertError::Decompress)?;
        chunk.truncate(read);
        // A consumer that has gone has its own error to tell.
        if read == 0 || output.send(chunk).is_err() {
            return Ok(());
        }
    }
    Err(ConvertError::Cancelled)
}

fn hash(input: Receiver<Vec<u8>>, output: &SyncSender<Vec<u8>>) -> String {
    let mut hash = Sha256::new();
    for chunk in input {
        hash.update(&chunk);
        if output.send(chunk).is_err() {
            break;
        }
    }
    digest::finish(hash)
}

struct Counted<'a> {
    extent: Extent,
    size: u64,
    progress: &'a dyn Fn(u64),
}

impl Read for Counted<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.extent.read(buffer)?;
        (self.progress)(self.size - self.extent.len());
        Ok(read)
    }
}

/// Reads the tar from `chunks`, and tells `observe` each chunk's length. It holds no descriptor.
pub(super) fn reader(chunks: Receiver<Vec<u8>>, observe: impl Fn(usize)) -> impl BufRead {
    let chunks = chunks.into_iter().inspect(move |chunk| observe(chunk.len()));
    ChunkReader { chunks, current: io::Cursor::default() }
}

struct ChunkReader<I> {
    chunks: I,
    current: io::Cursor<Vec<u8>>,
}

impl<I: Iterator<Item = Vec<u8>>> BufRead for ChunkReader<I> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.current.fill_buf()?.is_empty() {
            self.current = io::Cursor::new(self.chunks.next().unwrap_or_default());
        }
        self.current.fill_buf()
    }

    fn consume(&mut self, amount: usize) {
        self.current.consume(amount);
    }
}

impl<I: Iterator<Item = Vec<u8>>> Read for ChunkReader<I> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.fill_buf()?;
        self.current.read(buffer)
    }
}
