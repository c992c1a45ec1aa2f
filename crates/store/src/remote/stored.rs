//! A packed blob in the shared store.

use std::ops::Range;
use std::sync::Arc;

use aenv_types::BlobId;
use aenv_types::peers::Portion;
use bytes::Bytes;

use super::{Chunks, batches};
use crate::cache::{Admission, Cache};
use crate::chunk::{self, BlobKey, CHUNK, Space, in_memory};
use crate::packed::{FOOTER, Table};
use crate::parallel::in_parallel;
use crate::shared::{Part, Shared};
use crate::{Result, StoreError, mode};

/// The first request's length: the table of up to 1 GiB, and mostly a layer's index too.
const END: u64 = 128 << 10;
const VERIFY_REQUESTS: usize = 4;

#[derive(Debug)]
pub(crate) struct Stored {
    pub(super) shared: Arc<Shared>,
    pub(super) table: Table,
}

/// What opening a blob fetched.
struct End {
    tail: Vec<u8>,
    /// The last of the chunks' bytes.
    data: Bytes,
}

impl Stored {
    /// Takes the table from the cache, or else fetches it, in one or two requests.
    pub(crate) fn open(id: &BlobId, shared: &Arc<Shared>, cache: &Cache) -> Result<Self> {
        let blob = BlobKey::of(id);
        if let Some(Ok(table)) = cached_tail(blob, cache).map(|tail| Table::parse(blob, &tail)) {
            return Ok(Self { shared: Arc::clone(shared), table });
        }
        mode::may_wait(id)?;
        if let Some((table, tail)) = table_from_peer(id, shared)? {
            keep_tail(blob, &tail, cache, Admission::Read);
            return Ok(Self { shared: Arc::clone(shared), table });
        }
        let (stored, End { tail, data }) = Self::fetch_table(id, shared)?;
        keep_tail(blob, &tail, cache, Admission::Read);

        let (table, count) = (&stored.table, stored.table.chunks());
        let length = |first| table.span(&(first..count)).end - table.span(&(first..count)).start;
        let fits = (0..count).rev().take(4).take_while(|&at| length(at) <= data.len() as u64);
        let first = fits.last().unwrap_or(count);
        let span = &data[data.len() - in_memory(length(first))..];
        for (index, plain) in (first..count).zip(table.unpack(first..count, span)) {
            if let (Ok(plain), false) = (plain, table.is_zero(index)) {
                cache.insert(blob.chunk(Space::Data, index), &plain, Admission::Read);
            }
        }
        Ok(stored)
    }

    /// Opens a blob that has just been stored with this tail.
    pub(crate) fn uploaded(
        id: &BlobId,
        shared: &Arc<Shared>,
        tail: &[u8],
        cache: &Cache,
    ) -> Result<Self> {
        let blob = BlobKey::of(id);
        let table = Table::parse(blob, tail).map_err(|reason| StoreError::corrupt(id, reason))?;
        keep_tail(blob, tail, cache, Admission::Spare);
        Ok(Self { shared: Arc::clone(shared), table })
    }

    /// Opens the blob from the shared store, ignoring the cache.
    pub(crate) fn fresh(id: &BlobId, shared: &Arc<Shared>) -> Result<Self> {
        Ok(Self::fetch_table(id, shared)?.0)
    }

    fn fetch_table(id: &BlobId, shared: &Arc<Shared>) -> Result<(Self, End)> {
        let corrupt = |reason| StoreError::corrupt(id, reason);
        let end = shared.get(id, &Part::End(END))?;
        let (size, have) = (end.object_size, end.bytes.len() as u64);
        let length = Table::tail_length(&end.bytes, size).map_err(corrupt)?;
        let end = if let Some(data) = have.checked_sub(length).map(in_memory) {
            End { tail: end.bytes[data..].to_vec(), data: end.bytes.slice(..data) }
        } else {
            let rest = shared.get(id, &Part::Range(size - length..size - have))?;
            End { tail: [rest.bytes, end.bytes].concat(), data: Bytes::new() }
        };
        let table = Table::parse(BlobKey::of(id), &end.tail).map_err(corrupt)?;
        table.check_length(size).map_err(corrupt)?;
        Ok((Self { shared: Arc::clone(shared), table }, end))
    }

    /// The tail of a blob that has just been opened.
    pub(crate) fn tail(id: &BlobId, shared: &Arc<Shared>, cache: &Cache) -> Result<Vec<u8>> {
        let fetched = || Ok(Self::fetch_table(id, shared)?.1.tail);
        cached_tail(BlobKey::of(id), cache).map_or_else(fetched, Ok)
    }

    pub(super) fn fetch(&self, id: &BlobId, chunks: Range<u64>) -> Result<Chunks> {
        self.fetch_from_peer(id, &chunks).map_or_else(|| self.fetch_from_store(id, chunks), Ok)
    }

    fn fetch_from_peer(&self, id: &BlobId, chunks: &Range<u64>) -> Option<Chunks> {
        let home = self.shared.peers().home(id, Portion::Chunks(chunks.clone()))?;
        let length = chunks.clone().map(|index| chunk::length(index, self.table.size)).sum();
        self.shared.read_peer(home, length, |bytes| {
            let bytes = Bytes::from(bytes);
            let checked = |(index, plain)| {
                self.table.is_intact(index, plain).then(|| Ok(bytes.slice_ref(plain)))
            };
            chunks.clone().zip(bytes.chunks(CHUNK)).map(checked).collect()
        })
    }

    fn fetch_from_store(&self, id: &BlobId, chunks: Range<u64>) -> Result<Chunks> {
        let span = self.table.span(&chunks);
        let mut bytes = Bytes::new();
        if !span.is_empty() {
            bytes = self.shared.get(id, &Part::Range(span.clone()))?.bytes;
        }
        if bytes.len() as u64 != span.end - span.start {
            return Err(StoreError::corrupt(id, "it is truncated"));
        }
        let corrupt = |reason| StoreError::corrupt(id, reason);
        let plain = self.table.unpack(chunks, &bytes);
        Ok(plain.map(|plain| plain.map(Bytes::from).map_err(corrupt)).collect())
    }

    pub(crate) fn verify(&self, id: &BlobId) -> Result<()> {
        let batches: Vec<_> = batches(0..self.table.chunks()).collect();
        let check = |chunks: &Range<u64>| {
            let fetched = self.fetch_from_store(id, chunks.clone())?;
            fetched.into_iter().try_for_each(|chunk| chunk.map(drop))
        };
        in_parallel(&batches, VERIFY_REQUESTS, check).map(drop)
    }
}

/// The footer comes from the store itself. It vouches for the table, and that for every chunk.
fn table_from_peer(id: &BlobId, shared: &Shared) -> Result<Option<(Table, Vec<u8>)>> {
    let Some(home) = shared.peers().home(id, Portion::Tail) else { return Ok(None) };
    let footer = shared.get(id, &Part::End(FOOTER as u64))?;
    let length = Table::tail_length(&footer.bytes, footer.object_size);
    let length = length.map_err(|reason| StoreError::corrupt(id, reason))?;
    Ok(shared.read_peer(home, in_memory(length), |tail| {
        let table = Table::parse(BlobKey::of(id), &tail).ok()?;
        let is_it = tail.ends_with(&footer.bytes) && table.check_length(footer.object_size).is_ok();
        is_it.then_some((table, tail))
    }))
}

fn keep_tail(blob: BlobKey, tail: &[u8], cache: &Cache, admission: Admission) {
    for (index, bytes) in (0..).zip(tail.chunks(CHUNK)) {
        cache.insert(blob.chunk(Space::Table, index), bytes, admission);
    }
}

/// A tail is never a whole number of chunks, so its last piece is the short one.
fn cached_tail(blob: BlobKey, cache: &Cache) -> Option<Vec<u8>> {
    let mut tail = Vec::new();
    for index in 0.. {
        tail.extend(cache.read_whole(blob.chunk(Space::Table, index))?);
        if !tail.len().is_multiple_of(CHUNK) {
            break;
        }
    }
    Some(tail)
}
