//! Reads and writes for the kernel, on whose few threads nothing may wait for the network.
//!
//! Each is first tried where it arrives. One that needs bytes from afar is done again on a thread
//! that can wait, so a slow store holds up only those who read from it.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use aenv_store::{Mode, with_mode};
use aenv_types::causes;
use parking_lot::Mutex;
use rustix::io::Errno;
use tokio::runtime::{Builder, Runtime};

use super::room::Room;
use super::served::Served;
use crate::protocol::Kind;

/// Beyond this many waiting at once, they queue.
const MOST_WAITING: usize = 512;
const MOST_SPARE_BUFFERS: usize = 64;

#[derive(Debug)]
pub(super) struct Transfers {
    /// Only its pool of blocking threads is used. Absent only while it is dropped.
    waiting: Option<Runtime>,
    /// The last one in is the first out, as it is the likeliest to be in the processor's cache.
    spare: Mutex<Vec<Vec<u8>>>,
    room: Arc<Room>,
}

impl Transfers {
    pub(super) fn new(wait_for_room: Duration) -> io::Result<Self> {
        let mut pool = Builder::new_current_thread();
        let waiting = pool.max_blocking_threads(MOST_WAITING).thread_name("disks-wait").build()?;
        Ok(Self {
            waiting: Some(waiting),
            spare: Mutex::default(),
            room: Arc::new(Room::new(wait_for_room)),
        })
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
            match attempt(served, false, || served.read(buffer, offset)) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    let served = Arc::clone(served);
                    self.later(move || {
                        let mut buffer = vec![0; length];
                        let read = attempt(&served, true, || served.read(&mut buffer, offset));
                        answer(reported("read", &served, offset, read).map(|()| &buffer[..]));
                    });
                }
                read => answer(reported("read", served, offset, read).map(|()| &*buffer)),
            }
        });
    }

    /// A write can have to read: the rest of a sector, or a recorded page to compare with.
    pub(super) fn write(
        &self,
        served: &Arc<Served>,
        offset: u64,
        bytes: &[u8],
        answer: impl FnOnce(Result<(), Errno>) + Send + 'static,
    ) {
        // A capture that fails harms nothing, and its guest is stopped meanwhile.
        let room = Some(&self.room).filter(|_| served.kind != Kind::Recorder);
        match attempt(served, false, || served.write(bytes, offset)) {
            Err(error)
                if error.kind() == io::ErrorKind::WouldBlock
                    || room.is_some_and(|room| room.is_worth_waiting(&error)) =>
            {
                let (served, bytes, room) = (Arc::clone(served), bytes.to_vec(), room.cloned());
                self.later(move || {
                    let write = || attempt(&served, true, || served.write(&bytes, offset));
                    let written = room.map_or_else(write, |room| room.wait_for(write));
                    answer(reported("write", &served, offset, written));
                });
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

fn attempt<T>(served: &Served, wait: bool, transfer: impl FnOnce() -> T) -> T {
    with_mode(Mode { wait, keep_cached: served.keeps_layers_cached }, transfer)
}

/// Logs the cause, of which the guest sees only a number.
fn reported(action: &str, served: &Served, offset: u64, done: io::Result<()>) -> Result<(), Errno> {
    done.map_err(|error| {
        tracing::error!(
            "cannot {action} an export ({}) at byte {offset}: {}",
            served.name(),
            causes(&error)
        );
        match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Errno::NOSPC,
            io::ErrorKind::ReadOnlyFilesystem => Errno::ROFS,
            _ => Errno::IO,
        }
    })
}
