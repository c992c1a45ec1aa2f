//! The transfers of one export that are waiting for room on the host's disk, or for the store.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

#[derive(Debug, Default)]
pub(super) struct Waits {
    /// When each began to wait.
    since: Mutex<Vec<Instant>>,
    abandoned: AtomicBool,
}

/// A transfer counts as waiting until this is dropped.
pub(super) struct Wait<'a>(&'a Waits, Instant);

impl Waits {
    pub(super) fn begin(&self) -> Wait<'_> {
        let now = Instant::now();
        self.since.lock().push(now);
        Wait(self, now)
    }

    pub(super) fn longest(&self) -> Option<Duration> {
        self.since.lock().iter().min().map(Instant::elapsed)
    }

    /// From now on writes fail instead of waiting, because their guest has been ended.
    pub(super) fn abandon(&self) {
        self.abandoned.store(true, Ordering::Relaxed);
    }

    pub(super) fn is_abandoned(&self) -> bool {
        self.abandoned.load(Ordering::Relaxed)
    }
}

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        let mut since = self.0.since.lock();
        since.iter().position(|began| *began == self.1).map(|at| since.swap_remove(at));
    }
}
