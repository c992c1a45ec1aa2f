//! Whether anybody is using a run of a sandbox.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::{Mutex, MutexGuard};

#[derive(Clone, Debug)]
pub(crate) struct Activity(Arc<Mutex<Use>>);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Use {
    /// How many requests are open.
    pub open: usize,
    /// When one last began or ended.
    pub last: Instant,
    closed: bool,
}

/// One open request.
#[derive(Debug)]
pub(super) struct Visit(Activity);

impl Activity {
    pub(super) fn new() -> Self {
        Self(Arc::new(Mutex::new(Use { open: 0, last: Instant::now(), closed: false })))
    }

    fn lock(&self) -> MutexGuard<'_, Use> {
        self.0.lock()
    }

    pub fn read(&self) -> Use {
        *self.lock()
    }

    /// `None` if the sandbox is falling asleep.
    pub(super) fn visit(&self) -> Option<Visit> {
        let mut state = self.lock();
        if state.closed {
            return None;
        }
        (state.open, state.last) = (state.open + 1, Instant::now());
        Some(Visit(self.clone()))
    }

    /// Lets no more requests in, if none has come or gone since `seen` was read.
    pub fn close(&self, seen: Use) -> bool {
        let mut state = self.lock();
        state.closed = (state.open, state.last) == (seen.open, seen.last);
        state.closed
    }

    pub fn reopen(&self) {
        let mut state = self.lock();
        (state.closed, state.last) = (false, Instant::now());
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        (state.open, state.last) = (state.open - 1, Instant::now());
    }
}
