//! How a thread's reads behave. It is not an argument, as the layers in between have no use for it.

use std::cell::Cell;

use aenv_types::BlobId;

use crate::{Result, StoreError};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mode {
    /// When false, a read that needs the network fails at once, with `ErrorKind::WouldBlock`.
    pub wait: bool,
    /// When false, the bytes read leave the host's page cache a little later.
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

/// Fails if this thread may not wait. Call it before anything that may need the network.
pub(crate) fn may_wait(id: &BlobId) -> Result<()> {
    if current().wait { Ok(()) } else { Err(StoreError::WouldWait(id.clone())) }
}
