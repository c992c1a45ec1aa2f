//! Exports as ublk block devices.
//!
//! A VMM that does not use `O_DIRECT` writes into the host's cache of the device, and is told that
//! all is well long before the bytes get here. So a seal first has the kernel write those out, and
//! if one such write is ever refused, the disk is not what its guest believes and is given up.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use aenv_ublk::{Operation, Owner, Request, UblkError};
use parking_lot::Mutex;
use rustix::fs::{Advice, fadvise};
use rustix::io::Errno;

use super::served::Served;
use super::transfers::Transfers;

#[derive(Debug, thiserror::Error)]
#[error("the disk has lost writes that the host had cached for it")]
pub(super) struct LostWrites(#[source] Arc<io::Error>);

/// Dropping it removes the device.
#[derive(Debug)]
pub(super) struct Device {
    shared: Arc<Shared>,
    kernel: aenv_ublk::Device,
}

/// What a device shares with its thread.
#[derive(Debug)]
struct Shared {
    served: Arc<Served>,
    transfers: Arc<Transfers>,
    cache: Mutex<Cache>,
    /// Why a write was last refused. The kernel says only `EIO`.
    refusal: Mutex<Option<Errno>>,
    /// A check of the cache is queued.
    in_doubt: AtomicBool,
    lost: AtomicBool,
    released: AtomicBool,
}

#[derive(Debug)]
enum Cache {
    Closed,
    /// Open before anybody writes, as the kernel tells a failed writeback only to those who had
    /// the device open, and only once.
    Open(File),
    Lost(Arc<io::Error>),
}

impl Device {
    pub(super) fn start(
        served: Served,
        owner: Owner,
        transfers: Arc<Transfers>,
    ) -> Result<Self, UblkError> {
        let shared = Arc::new(Shared {
            served: Arc::new(served),
            transfers,
            cache: Mutex::new(Cache::Closed),
            refusal: Mutex::default(),
            in_doubt: AtomicBool::new(false),
            lost: AtomicBool::new(false),
            released: AtomicBool::new(false),
        });
        let server = Arc::clone(&shared);
        let kernel = aenv_ublk::Device::start(shared.served.size, owner, move |request| {
            server.serve(request)
        })?;
        let path = kernel.path();
        let file =
            File::open(path).map_err(|source| UblkError::Open { path: path.into(), source })?;
        *shared.cache.lock() = Cache::Open(file);
        Ok(Self { shared, kernel })
    }

    pub(super) fn path(&self) -> &Path {
        self.kernel.path()
    }

    pub(super) fn served(&self) -> &Arc<Served> {
        &self.shared.served
    }

    /// Gets into the top all that has been written so far.
    pub(super) fn flush(&self) -> Result<(), LostWrites> {
        self.shared.flush()
    }

    /// Empties the host's cache of the device.
    pub(super) fn page_out(&self) -> io::Result<()> {
        self.flush().map_err(io::Error::other)?;
        if let Cache::Open(file) = &*self.shared.cache.lock() {
            fadvise(file, 0, None, Advice::DontNeed)?;
        }
        Ok(())
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        self.shared.released.store(true, Ordering::SeqCst);
        *self.shared.cache.lock() = Cache::Closed;
    }
}

impl Shared {
    fn flush(&self) -> Result<(), LostWrites> {
        let mut cache = self.cache.lock();
        if let Cache::Open(file) = &*cache
            && let Err(error) = file.sync_data()
        {
            let error = self.refusal.lock().map_or(error, io::Error::from);
            tracing::error!(
                "a block device has lost cached writes, and fails from now on: {error}"
            );
            self.lost.store(true, Ordering::SeqCst);
            *cache = Cache::Lost(Arc::new(error));
        }
        match &*cache {
            Cache::Lost(cause) => Err(LostWrites(Arc::clone(cause))),
            Cache::Open(_) | Cache::Closed => Ok(()),
        }
    }

    fn serve(self: &Arc<Self>, request: Request) {
        if self.released.load(Ordering::SeqCst) {
            // The kernel writes out its cache before it lets go, into a top that is being deleted.
            let is_read = request.operation == Operation::Read;
            return request.answer(if is_read { Err(Errno::IO) } else { Ok(()) });
        }
        if self.lost.load(Ordering::SeqCst) {
            return request.answer(Err(Errno::IO));
        }
        let Self { served, transfers, .. } = &**self;
        let (offset, length) = (request.offset, request.length as usize);
        match request.operation {
            Operation::Read => transfers.read(served, offset, length, move |read| {
                let given = read.and_then(|bytes| request.give_data(bytes).map_err(|_| Errno::IO));
                request.answer(given);
            }),
            Operation::Write => transfers.with_buffer(length, |bytes| {
                let (taken, this) = (request.take_data(bytes), Arc::clone(self));
                let answer = move |written| this.written(request, written);
                match taken {
                    Ok(()) => transfers.write(served, offset, bytes, answer),
                    Err(_) => answer(Err(Errno::IO)),
                }
            }),
            Operation::Zero => {
                transfers.zero(served, offset, length as u64, |zeroed| request.answer(zeroed));
            }
        }
    }

    /// A direct writer is told of a failure, and that is the end of it. Only the kernel knows which
    /// kind this was, and it must be asked before it drops the page and reads the old one.
    fn written(self: Arc<Self>, request: Request, outcome: Result<(), Errno>) {
        let Err(errno) = outcome else { return request.answer(outcome) };
        *self.refusal.lock() = Some(errno);
        request.answer(outcome);
        if !self.in_doubt.swap(true, Ordering::SeqCst) {
            Arc::clone(&self.transfers).later(move || {
                self.in_doubt.store(false, Ordering::SeqCst);
                // It has logged a loss, and the next seal reports it.
                let _ = self.flush();
            });
        }
    }
}
