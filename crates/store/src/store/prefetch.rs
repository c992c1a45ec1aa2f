//! Filling the cache before the reads come.

use std::ops::Range;
use std::sync::Arc;

use aenv_types::BlobId;

use super::Store;
use super::trace::{Ranges, ranges};
use crate::chunk::CHUNK_BYTES;
use crate::parallel::{REQUESTS, gather, in_parallel};
use crate::remote::{BATCH, Remote, batches};
use crate::{Fault, Result, StoreError};

/// No start waits for warming, so it makes few requests at once and leaves starts the network.
const WARM_REQUESTS: usize = 8;

type Request = (Arc<Remote>, Range<u64>);

impl Store {
    /// Fetches what the cache lacks of the chunks in a [trace](Store::start_trace), up to half of
    /// the cache. Blobs that are gone are skipped.
    pub fn prefetch(&self, trace: &BlobId) -> Result<()> {
        let traced = self.load_trace(trace)?;
        let blobs = gather(&traced, |(id, _)| self.open_unless_gone(id))?;
        let (mut requests, mut room) = (Vec::new(), self.0.cache.room() / 2);
        for (blob, (_, traced)) in blobs.iter().zip(traced) {
            let Some(remote) = blob.as_ref().and_then(|blob| blob.remote()) else { continue };
            let end = remote.chunks().end;
            let chunks = traced.into_iter().flat_map(|range| range.start..range.end.min(end));
            let chunks = chunks.filter(|&index| !remote.is_zero(index)).take(room);
            let missing = self.missing(&remote, chunks.inspect(|_| room -= 1));
            requests.extend(missing.into_iter().map(|range| (Arc::clone(&remote), range)));
        }
        fetch(bridge_gaps(requests), REQUESTS)
    }

    /// Fetches what the cache lacks of whole blobs.
    pub fn warm(&self, ids: &[BlobId]) -> Result<()> {
        let mut ids = ids.to_vec();
        ids.sort_unstable();
        ids.dedup();
        let blobs = gather(&ids, |id| self.open_blob(id))?;
        let remotes: Vec<_> = blobs.iter().filter_map(|blob| blob.remote()).collect();
        // The rest of the cache is its small queue.
        let room = self.0.cache.capacity as u64 * 9 / 10;
        let needed = remotes.iter().map(|remote| remote.chunks_with_data());
        let needed = needed.fold(0, u64::saturating_add);
        if needed > room {
            let needed = needed.saturating_mul(CHUNK_BYTES);
            return Err(StoreError::TooLarge { needed, room: room * CHUNK_BYTES });
        }
        let requests = remotes.iter().flat_map(|remote| {
            let chunks = remote.chunks().filter(|&index| !remote.is_zero(index));
            self.missing(remote, chunks).into_iter().map(|range| (Arc::clone(remote), range))
        });
        let requests = bridge_gaps(requests.collect());
        let lacked_some = !requests.is_empty();
        fetch(requests, WARM_REQUESTS)?;
        if lacked_some && self.0.cache.room() == 0 {
            let reason = "the cache cannot be written, so its disk may be full".to_owned();
            return Err(StoreError::Shared { action: "warm blobs", fault: Fault::Full, reason });
        }
        Ok(())
    }

    fn missing(&self, remote: &Remote, chunks: impl Iterator<Item = u64>) -> Ranges {
        ranges(chunks.filter(|&index| !self.0.cache.want(remote.key(index))))
    }
}

fn fetch(ranges: Vec<Request>, width: usize) -> Result<()> {
    let split =
        |(remote, range): Request| batches(range).map(move |range| (Arc::clone(&remote), range));
    let requests: Vec<_> = ranges.into_iter().flat_map(split).collect();
    in_parallel(&requests, width, |(remote, chunks)| remote.prefetch(chunks.clone())).map(drop)
}

/// Joins ranges across the smallest gaps, until all can be asked for at once or the gaps would add
/// a quarter to the bytes.
fn bridge_gaps(ranges: Vec<Request>) -> Vec<Request> {
    let gap = |((remote, before), (next_remote, after)): (&Request, &Request)| {
        let between = before.end..after.start;
        let near =
            Arc::ptr_eq(remote, next_remote) && between.end.checked_sub(between.start)? < BATCH;
        near.then(|| between.filter(|&index| !remote.is_zero(index)).count() as u64)
    };
    let pairs = ranges.iter().zip(ranges.iter().skip(1)).enumerate();
    let mut gaps: Vec<_> = pairs.filter_map(|(at, pair)| Some((gap(pair)?, at + 1))).collect();
    gaps.sort_unstable();

    let mut budget = ranges.iter().map(|(_, range)| range.end - range.start).sum::<u64>() / 4;
    let mut joins_previous = vec![false; ranges.len()];
    for (joined, (cost, at)) in gaps.into_iter().enumerate() {
        if cost > budget || (cost > 0 && ranges.len() - joined <= REQUESTS) {
            break;
        }
        (budget, joins_previous[at]) = (budget - cost, true);
    }
    let mut bridged: Vec<Request> = Vec::new();
    for (request, joins) in ranges.into_iter().zip(joins_previous) {
        match bridged.last_mut() {
            Some((_, last)) if joins => last.end = request.1.end,
            _ => bridged.push(request),
        }
    }
    bridged
}
