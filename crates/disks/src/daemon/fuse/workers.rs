//! Parks the FUSE threads that are not needed during a stream of large writes.
//!
//! The kernel gives each request to the thread that has waited longest, and each thread has its
//! own buffer for what is written. With all of them taking turns, no buffer is ever in the
//! processor's cache, and a large write takes a fifth longer.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

/// How many threads stay available. With fewer, each request would have to wake one.
const ENOUGH: usize = 2;
/// A thread comes back by itself, so nothing has to tell it that the mount has gone.
const REST: Duration = Duration::from_millis(200);

#[derive(Debug)]
pub(super) struct Workers {
    /// The threads that are neither resting nor in a transfer, which may wait for the host's disk.
    available: AtomicUsize,
    resting: Mutex<()>,
    wanted: Condvar,
}

/// A thread does not count as available while it holds this guard.
pub(super) struct BusyWorker<'a>(&'a Workers);

impl Workers {
    pub(super) fn new(threads: usize) -> Self {
        Self { available: threads.into(), resting: Mutex::new(()), wanted: Condvar::new() }
    }

    pub(super) fn busy(&self) -> BusyWorker<'_> {
        if self.available.fetch_sub(1, Ordering::SeqCst) == 1 {
            let _resting = self.resting.lock();
            self.wanted.notify_one();
        }
        BusyWorker(self)
    }
}

impl BusyWorker<'_> {
    /// Parks the thread until it is wanted again, if enough others are available.
    pub(super) fn rest(self) {
        let mut resting = self.0.resting.lock();
        if self.0.available.load(Ordering::SeqCst) >= ENOUGH {
            self.0.wanted.wait_for(&mut resting, REST);
        }
    }
}

impl Drop for BusyWorker<'_> {
    fn drop(&mut self) {
        self.0.available.fetch_add(1, Ordering::SeqCst);
    }
}
