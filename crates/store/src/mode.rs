//! How a thread's reads behave. It is not an argument, as the layers in between have no use for it.

use std::cell::Cell;

use aenv_types::BlobId;

use crate::StoreError;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mode {
    /// If not, a read that needs the network fails at once, with `ErrorKind::WouldBlock`.
    pub wait: bool,
    /// If not, the bytes read leave the host's page cache a little later.
    pub keep_cached: bool,
}

impl Default for Mode {
    fn default() -> Self {
        Self { wait: true, keep_cached: true }
    }
}

thread_local! {
    static MODE: Cell<Mode> = Cell::default();
}

/// Runs `reads` on this thread in `mode`.
pub fn with_mode<T>(mode: Mode, reads: impl FnOnce() -> T) -> T {
    struct Restore(Mode);

    impl Drop for Restore {
        fn drop(&mut self) {
            MODE.set(self.0);
        }
    }

    let _restore = Restore(MODE.replace(mode));
    reads()
}

pub(crate) fn current() -> Mode {
    MODE.get()
}

/// To be called before anything that may take a request's time.
pub(crate) fn may_wait(id: &BlobId) -> Result<(), StoreError> {
    if current().wait { Ok(()) } else { Err(StoreError::WouldWait(id.clone())) }
}
