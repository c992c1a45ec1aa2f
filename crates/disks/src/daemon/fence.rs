//! Keeping the calls of a server that has died from landing among its successor's.
//!
//! Pages that a late call read from a VMM could otherwise be recorded over newer ones.

use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::{RwLock, RwLockReadGuard};

/// A connection's place in the order in which they were accepted.
#[derive(Clone, Copy, Debug)]
pub(super) struct Serial(u64);

#[derive(Debug, Default)]
pub(super) struct Fence {
    accepted: AtomicU64,
    oldest_admitted: AtomicU64,
    calls: RwLock<()>,
}

impl Fence {
    pub(super) fn number(&self) -> Serial {
        Serial(self.accepted.fetch_add(1, Ordering::SeqCst))
    }

    pub(super) fn admits(&self, serial: Serial) -> bool {
        serial.0 >= self.oldest_admitted.load(Ordering::SeqCst)
    }

    /// For a call that changes an export: a successor waits until the guard is dropped.
    pub(super) fn enter(&self, serial: Serial) -> Option<RwLockReadGuard<'_, ()>> {
        Some(self.calls.read()).filter(|_| self.admits(serial))
    }

    /// Shuts out the connections before `serial`, and waits for those that have entered.
    pub(super) fn raise(&self, serial: Serial) {
        self.oldest_admitted.fetch_max(serial.0, Ordering::SeqCst);
        drop(self.calls.write());
    }

    /// Once the files are unmounted guests get errors, and no capture may have those.
    pub(super) fn close(&self) {
        self.oldest_admitted.store(u64::MAX, Ordering::SeqCst);
    }
}
