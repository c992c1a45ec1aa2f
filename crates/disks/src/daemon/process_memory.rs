//! Recording pages straight from another process's memory, and writing them back into one.

use std::io::{self, IoSlice, IoSliceMut};
use std::panic::resume_unwind;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};
use std::thread::{self, ScopedJoinHandle};

use aenv_layers::Extent;
use aenv_types::{MemoryRegion, PAGE_SIZE};
use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::unistd::Pid;
use serde_json::Value;
use tracing::warn;

use super::exports::Exports;
use super::served::Served;
use crate::process::Call;
use crate::protocol::{Kind, Lease};

/// Small enough to stay in the processor's cache from being read to being written, and to have
/// fewer pieces than one system call can take.
const BATCH: u64 = 256 << 10;
const BATCHES_PER_THREAD: usize = 3;
/// Writes to one file take turns, so more would only wait.
const MOST_THREADS: usize = 4;

#[derive(Debug, thiserror::Error)]
pub(super) enum RecordError {
    #[error("only a recorder can record a process")]
    NotRecorder,
    #[error("the range {start}..{end} is not page-aligned, ascending and within {size} bytes")]
    Range { start: u64, end: u64, size: u64 },
    #[error("cannot reach the memory of process {pid} at {address:#x}")]
    Process { pid: u32, address: u64, source: io::Error },
    #[error("the process has not mapped each of the {0} bytes of memory exactly once")]
    Regions(u64),
    #[error("cannot read the saved pages")]
    Layers(#[source] io::Error),
    #[error("cannot store the pages")]
    Write(#[source] io::Error),
}

/// An offset and a length.
type Piece = (u64, usize);

pub(super) fn answer(
    exports: &Arc<Exports>,
    lease: &Lease,
    call: Call,
) -> Result<Value, RecordError> {
    let served = exports.leased(lease).ok_or(RecordError::NotRecorder)?;
    match call {
        Call::PageOut => {
            let (exports, lease) = (Arc::clone(exports), lease.clone());
            let page_out = move || {
                exports.page_out(&lease).inspect_err(|error| warn!("cannot page out: {error}"))
            };
            let thread = thread::Builder::new().name("disks-page-out".into());
            thread.spawn(page_out).map_err(RecordError::Write)?;
        }
        _ if served.kind != Kind::Recorder => return Err(RecordError::NotRecorder),
        Call::Record { pid, address, ranges, mapped } => {
            record(&served, pid, address, &ranges, mapped)?
        }
        Call::Overlay { pid, regions, mapped } => overlay(&served, pid, regions, mapped)?,
        Call::MeasureOverlay { mapped } => {
            let bytes: u64 = above(&served, mapped).iter().map(|(start, end)| end - start).sum();
            return Ok(bytes.into());
        }
    }
    Ok(Value::Null)
}

fn record(
    recorder: &Served,
    pid: u32,
    address: u64,
    ranges: &[(u64, u64)],
    mapped: usize,
) -> Result<(), RecordError> {
    check(ranges, recorder.size)?;
    in_batches(ranges, |batch, buffer| {
        recorder.admit(buffer.len()).map_err(RecordError::Write)?;
        transfer(pid, address, batch, |pid, remote| {
            process_vm_readv(pid, &mut [IoSliceMut::new(buffer)], remote)
        })?;
        let mut rest = &*buffer;
        let mut pieces = Vec::with_capacity(batch.len());
        for &(offset, length) in batch {
            let (bytes, later) = rest.split_at(length);
            pieces.push((offset, bytes));
            rest = later;
        }
        recorder.disk.record_above(mapped, &pieces).map_err(RecordError::Write)
    })
}

fn overlay(
    recorder: &Served,
    pid: u32,
    mut regions: Vec<MemoryRegion>,
    mapped: usize,
) -> Result<(), RecordError> {
    regions.sort_by_key(|region| region.offset);
    let follow = |end, region: &MemoryRegion| (region.offset == end).then(|| end + region.length);
    if regions.iter().try_fold(0, follow) != Some(recorder.size) {
        return Err(RecordError::Regions(recorder.size));
    }
    let ranges = above(recorder, mapped);
    regions.into_iter().try_for_each(|MemoryRegion { offset: first, length, address }| {
        let within = |&(start, end): &(u64, u64)| (start.max(first), end.min(first + length));
        let ranges: Vec<_> = ranges.iter().map(within).filter(|(start, end)| start < end).collect();
        in_batches(&ranges, |batch, buffer| {
            let mut filled = 0;
            for &(offset, length) in batch {
                let part = &mut buffer[filled..][..length];
                recorder.disk.read_at(part, offset).map_err(RecordError::Layers)?;
                filled += length;
            }
            transfer(pid, address.wrapping_sub(first), batch, |pid, remote| {
                process_vm_writev(pid, &[IoSlice::new(buffer)], remote)
            })
        })
    })
}

/// The pages of which the layers above the `mapped` bottom ones say anything, zeros included.
fn above(recorder: &Served, mapped: usize) -> Vec<(u64, u64)> {
    let stack = recorder.chain().stack;
    let pages = |extent: &Extent| {
        let (start, end) = (extent.start.offset(), extent.end.offset());
        (start - start % PAGE_SIZE, end.next_multiple_of(PAGE_SIZE).min(recorder.size))
    };
    let extents = stack.layers().iter().skip(mapped).flat_map(|layer| layer.extents());
    let mut ranges: Vec<_> = extents.map(pages).filter(|(start, end)| start < end).collect();
    // Each layer's are in order already, which this sort makes use of.
    ranges.sort();
    ranges.dedup_by(|next, last| {
        let touches = next.0 <= last.1;
        if touches {
            last.1 = last.1.max(next.1);
        }
        touches
    });
    ranges
}

/// Calls `work` with each batch and a buffer of its size, on several threads if there are several.
fn in_batches(
    ranges: &[(u64, u64)],
    work: impl Fn(&[Piece], &mut [u8]) -> Result<(), RecordError> + Sync,
) -> Result<(), RecordError> {
    static CORES: LazyLock<usize> =
        LazyLock::new(|| thread::available_parallelism().map_or(1, usize::from));
    let (batches, next) = (batches(ranges), AtomicUsize::new(0));
    let worker = || {
        let mut buffer = vec![0; length(BATCH)];
        while let Some(batch) = batches.get(next.fetch_add(1, Ordering::Relaxed)) {
            let done = work(batch, &mut buffer[..batch.iter().map(|piece| piece.1).sum()]);
            done.inspect_err(|_| next.store(batches.len(), Ordering::Relaxed))?;
        }
        Ok(())
    };
    thread::scope(|scope| {
        let count = (batches.len() / BATCHES_PER_THREAD).min(*CORES).min(MOST_THREADS);
        // Without a thread, the work only takes longer.
        let others: Vec<_> = (1..count)
            .filter_map(|_| thread::Builder::new().spawn_scoped(scope, worker).ok())
            .collect();
        let join = |thread: ScopedJoinHandle<_>| {
            thread.join().unwrap_or_else(|panic| resume_unwind(panic))
        };
        worker().and(others.into_iter().try_for_each(join))
    })
}

fn check(ranges: &[(u64, u64)], size: u64) -> Result<(), RecordError> {
    let mut earliest = 0;
    for &(start, end) in ranges {
        if start < earliest || end < start || end > size || !(start | end).is_multiple_of(PAGE_SIZE)
        {
            return Err(RecordError::Range { start, end, size });
        }
        earliest = end;
    }
    Ok(())
}

fn length(bytes: u64) -> usize {
    usize::try_from(bytes).expect("a batch fits in memory")
}

/// Cuts the ranges into lists of at most [`BATCH`] bytes.
fn batches(ranges: &[(u64, u64)]) -> Vec<Vec<Piece>> {
    let (mut batches, mut batch, mut room) = (Vec::new(), Vec::new(), BATCH);
    for &(mut start, end) in ranges {
        while start < end {
            let taken = room.min(end - start);
            batch.push((start, length(taken)));
            (start, room) = (start + taken, room - taken);
            if room == 0 {
                batches.push(std::mem::take(&mut batch));
                room = BATCH;
            }
        }
    }
    batches.extend((!batch.is_empty()).then_some(batch));
    batches
}

/// Has `copy` move all of `batch`, or says at which address it could not.
fn transfer(
    pid: u32,
    address: u64,
    batch: &[Piece],
    copy: impl FnOnce(Pid, &[RemoteIoVec]) -> nix::Result<usize>,
) -> Result<(), RecordError> {
    let failed_at = |offset: u64, errno: nix::Error| RecordError::Process {
        pid,
        address: address.wrapping_add(offset),
        source: errno.into(),
    };
    let failed = |errno| failed_at(batch[0].0, errno);
    let process = Pid::from_raw(i32::try_from(pid).map_err(|_| failed(nix::Error::ESRCH))?);
    let remote = |&(offset, len): &Piece| {
        Some(RemoteIoVec { base: usize::try_from(address.wrapping_add(offset)).ok()?, len })
    };
    let remote: Option<Vec<_>> = batch.iter().map(remote).collect();
    let mut copied =
        copy(process, &remote.ok_or_else(|| failed(nix::Error::EFAULT))?).map_err(failed)?;
    // The kernel stops short, with no error, at the first page that it cannot reach.
    for &(offset, length) in batch {
        if copied < length {
            return Err(failed_at(offset + copied as u64, nix::Error::EFAULT));
        }
        copied -= length;
    }
    Ok(())
}
