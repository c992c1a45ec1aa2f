//! Recording pages straight from another process's memory.

use std::io::{self, IoSliceMut};

use aenv_types::{MIB, PAGE_SIZE};
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;

use super::served::Served;

/// Small enough to stay in the processor's cache from being read to being written, and to have
/// fewer runs than one system call can take.
const BATCH: u64 = MIB;

#[derive(Debug, thiserror::Error)]
pub(super) enum RecordError {
    #[error("only a recorder can record a process")]
    NotRecorder,
    #[error("the range {start}..{end} is not page-aligned, ascending and within {size} bytes")]
    Range { start: u64, end: u64, size: u64 },
    #[error("cannot read the memory of process {pid} at {address:#x}")]
    Read { pid: u32, address: u64, source: io::Error },
    #[error("cannot store the pages")]
    Write(#[source] io::Error),
}

/// An offset and a length.
type Piece = (u64, usize);

pub(super) fn record(
    recorder: &Served,
    pid: u32,
    address: u64,
    ranges: &[(u64, u64)],
) -> Result<(), RecordError> {
    check(ranges, recorder.size)?;
    let mut buffer = vec![0; length(BATCH)];
    for batch in batches(ranges) {
        let buffer = &mut buffer[..batch.iter().map(|piece| piece.1).sum()];
        read(pid, address, &batch, buffer).map_err(|(offset, source)| RecordError::Read {
            pid,
            address: address.wrapping_add(offset),
            source,
        })?;
        let mut rest = &*buffer;
        let mut runs = Vec::with_capacity(batch.len());
        for (offset, length) in batch {
            let (bytes, later) = rest.split_at(length);
            runs.push((offset, bytes));
            rest = later;
        }
        recorder.disk.record(&runs).map_err(RecordError::Write)?;
    }
    Ok(())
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

/// Fills `buffer`, or says at which offset it could not.
fn read(
    pid: u32,
    address: u64,
    batch: &[Piece],
    buffer: &mut [u8],
) -> Result<(), (u64, io::Error)> {
    let failed = |errno: nix::Error| (batch[0].0, io::Error::from(errno));
    let pid = Pid::from_raw(i32::try_from(pid).map_err(|_| failed(nix::Error::ESRCH))?);
    let remote = |&(offset, len): &Piece| {
        Some(RemoteIoVec { base: usize::try_from(address.checked_add(offset)?).ok()?, len })
    };
    let remote: Option<Vec<_>> = batch.iter().map(remote).collect();
    let remote = remote.ok_or_else(|| failed(nix::Error::EFAULT))?;
    let mut read =
        process_vm_readv(pid, &mut [IoSliceMut::new(buffer)], &remote).map_err(failed)?;
    // The kernel stops short, with no error, at the first page that it cannot read.
    for &(offset, length) in batch {
        if read < length {
            return Err((offset + read as u64, nix::Error::EFAULT.into()));
        }
        read -= length;
    }
    Ok(())
}

pub(super) fn answer(
    _: &super::exports::Exports,
    _: &crate::protocol::Lease,
    _: serde_json::Value,
) -> Result<serde_json::Value, RecordError> {
    Err(RecordError::NotRecorder)
}
