//! Reads and writes for the kernel, on whose few threads nothing may wait for the network.
//!
//! Each is first tried where it arrives. One that needs remote bytes is done again on a thread
//! that can wait, so a slow store holds up only those who read from it.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use aenv_ext4::{Damaged, Filesystem};
use aenv_store::{Mode, with_mode};
use aenv_types::causes;
use aenv_types::disturbance::Kind;
use parking_lot::Mutex;
use rustix::io::Errno;
use tokio::runtime::{Builder, Runtime};

use super::served::Served;

/// How many transfers may wait on threads at once. Any more are queued.
const MOST_WAITING: usize = 512;
const MOST_SPARE_BUFFERS: usize = 64;
const TRY_FOR_ROOM_EVERY: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub(super) struct Transfers {
    /// Runs the transfers that wait. Absent only while it is dropped.
    waiting: Option<Runtime>,
    /// The last one in is the first out, as it is the likeliest to be in the processor's cache.
    spare: Mutex<Vec<Vec<u8>>>,
}

impl Transfers {
    pub(super) fn new() -> io::Result<Self> {
        let mut pool = Builder::new_multi_thread();
        pool.worker_threads(1).enable_time().max_blocking_threads(MOST_WAITING);
        Ok(Self { waiting: Some(pool.thread_name("disks-wait").build()?), spare: Mutex::default() })
    }

    /// Calls `answer`, now or later and from any thread.
    pub(super) fn read(
        &self,
        served: &Arc<Served>,
        offset: u64,
        length: usize,
        answer: impl FnOnce(Result<&[u8], Errno>) + Send + 'static,
    ) {
        self.with_buffer(length, |buffer| {
            match attempt(served, false, || served.disk.read_at(buffer, offset)) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    let served = Arc::clone(served);
                    self.later(move || {
                        let mut buffer = vec![0; length];
                        let fetch = || served.disk.read_at(&mut buffer, offset);
                        let read = attempt(&served, true, fetch);
                        answer(reported("read", &served, offset, read).map(|()| &buffer[..]));
                    });
                }
                read => answer(reported("read", served, offset, read).map(|()| &*buffer)),
            }
        });
    }

    /// Runs `work`, which reads the files of a tree, and calls `answer` as [`Self::read`] does.
    pub(super) fn read_tree<T>(
        &self,
        served: Arc<Served>,
        work: impl Fn(&Filesystem) -> io::Result<T> + Send + 'static,
        answer: impl FnOnce(Result<T, Errno>) + Send + 'static,
    ) {
        let read = move |served: &Served, wait| {
            let filesystem = served.filesystem.as_ref().ok_or(io::ErrorKind::NotFound)?;
            attempt(served, wait, || work(filesystem))
        };
        match read(&served, false) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                self.later(move || answer(reported("read", &served, 0, read(&served, true))));
            }
            done => answer(reported("read", &served, 0, done)),
        }
    }

    /// A write can have to read: the rest of a sector, or a recorded page to compare with.
    pub(super) fn write(
        &self,
        served: &Arc<Served>,
        offset: u64,
        bytes: &[u8],
        answer: impl FnOnce(Result<(), Errno>) + Send + 'static,
    ) {
        match attempt(served, false, || served.write(bytes, offset)) {
            Err(error)
                if error.kind() == io::ErrorKind::WouldBlock || served.waits_after(&error) =>
            {
                let (served, bytes) = (Arc::clone(served), Arc::from(bytes));
                let write = async move {
                    let written = write_when_room(&served, offset, bytes).await;
                    answer(reported("write", &served, offset, written));
                };
                self.waiting.as_ref().map(|pool| pool.spawn(write));
            }
            written => answer(reported("write", served, offset, written)),
        }
    }

    pub(super) fn zero(
        &self,
        served: &Arc<Served>,
        offset: u64,
        length: u64,
        answer: impl FnOnce(Result<(), Errno>) + Send + 'static,
    ) {
        match attempt(served, false, || served.zero(offset, length)) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                let served = Arc::clone(served);
                self.later(move || {
                    let zeroed = attempt(&served, true, || served.zero(offset, length));
                    answer(reported("zero", &served, offset, zeroed));
                });
            }
            zeroed => answer(reported("zero", served, offset, zeroed)),
        }
    }

    /// Lends a buffer that still has another export's bytes, so it must be filled before it is shown.
    pub(super) fn with_buffer(&self, length: usize, fill: impl FnOnce(&mut [u8])) {
        let mut buffer = self.spare.lock().pop().unwrap_or_default();
        if buffer.len() < length {
            buffer = vec![0; length];
        }
        fill(&mut buffer[..length]);
        let mut spare = self.spare.lock();
        if spare.len() < MOST_SPARE_BUFFERS {
            spare.push(buffer);
        }
    }

    /// Runs `job` on a thread that may wait.
    pub(super) fn later(&self, job: impl FnOnce() + Send + 'static) {
        if let Some(pool) = &self.waiting {
            pool.spawn_blocking(job);
        }
    }
}

impl Drop for Transfers {
    /// The daemon's end does not wait for a store that does not answer.
    fn drop(&mut self) {
        if let Some(pool) = self.waiting.take() {
            pool.shutdown_background();
        }
    }
}

/// A write holds no thread while it waits for room, so any number of them may wait.
async fn write_when_room(served: &Arc<Served>, offset: u64, bytes: Arc<[u8]>) -> io::Result<()> {
    let mut waiting = None;
    loop {
        let (export, bytes) = (Arc::clone(served), Arc::clone(&bytes));
        let write = move || attempt(&export, true, || export.write(&bytes, offset));
        match tokio::task::spawn_blocking(write).await? {
            Err(error) if served.waits_after(&error) => {
                waiting.get_or_insert_with(|| served.waits.begin());
                if !served.is_greedy() {
                    served.disturb(Kind::DiskHeld, "a write waited for room on the host's disk");
                }
                tokio::time::sleep(TRY_FOR_ROOM_EVERY).await;
            }
            written => return written,
        }
    }
}

fn attempt<T>(served: &Served, wait: bool, transfer: impl FnOnce() -> T) -> T {
    let transfer = || with_mode(Mode { wait, keep_cached: served.keeps_layers_cached }, transfer);
    if wait { served.fetching(transfer) } else { transfer() }
}

/// Logs the cause, of which the guest sees only a number.
fn reported<T>(
    action: &str,
    served: &Served,
    offset: u64,
    done: io::Result<T>,
) -> Result<T, Errno> {
    done.map_err(|error| {
        // Whoever wrote the disk is the cause, and the host has not failed.
        if Damaged::is(&error) {
            return Errno::UCLEAN;
        }
        let (name, cause) = (served.name(), causes(&error));
        tracing::error!("cannot {action} an export ({name}) at byte {offset}: {cause}");
        match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Errno::NOSPC,
            io::ErrorKind::ReadOnlyFilesystem => Errno::ROFS,
            _ => {
                let detail = format!("the host could not {action} its disk or memory");
                served.disturb(Kind::DiskFailed, detail);
                Errno::IO
            }
        }
    })
}
