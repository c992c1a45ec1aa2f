//! Whether anybody is using a running sandbox.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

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

#[derive(Debug)]
pub(super) struct OpenRequest(Activity);

impl Activity {
    pub(super) fn new() -> Self {
        Self(Arc::new(Mutex::new(Use { open: 0, last: Instant::now(), closed: false })))
    }

    pub fn read(&self) -> Use {
        *self.0.lock()
    }

    /// `None` if the sandbox is falling asleep.
    pub(super) fn open_request(&self) -> Option<OpenRequest> {
        let mut state = self.0.lock();
        if state.closed {
            return None;
        }
        (state.open, state.last) = (state.open + 1, Instant::now());
        Some(OpenRequest(self.clone()))
    }

    /// Lets no more requests in, if none has come or gone since `seen` was read.
    pub fn close(&self, seen: Use) -> bool {
        let mut state = self.0.lock();
        state.closed = (state.open, state.last) == (seen.open, seen.last);
        state.closed
    }

    pub fn reopen(&self) {
        let mut state = self.0.lock();
        (state.closed, state.last) = (false, Instant::now());
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        let mut state = self.0.0.lock();
        (state.open, state.last) = (state.open - 1, Instant::now());
    }
}
