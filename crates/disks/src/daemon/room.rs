//! Keeping the exports' writes out of the host's reserve.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicI64, Ordering};

use aenv_store::{Reserve, Writer};
use aenv_types::MIB;

/// While there is room, the free space is measured once for this many bytes written.
const MEASURE_EVERY: u64 = 4 * MIB;

#[derive(Debug)]
pub(super) struct Room {
    pub(super) reserve: Reserve,
    store: File,
    /// How many more bytes may be written before the next measurement.
    credit: AtomicI64,
}

impl Room {
    pub(super) fn new(reserve: Reserve, store: &Path) -> io::Result<Self> {
        Ok(Self { reserve, store: File::open(store)?, credit: AtomicI64::new(0) })
    }

    /// Refuses a write of `length` bytes if the disk is too full for that writer.
    pub(super) fn admit(&self, length: usize, writer: impl FnOnce() -> Writer) -> io::Result<()> {
        let length = i64::try_from(length).unwrap_or(i64::MAX);
        if self.credit.fetch_sub(length, Ordering::Relaxed) > length {
            return Ok(());
        }
        let space = rustix::fs::fstatvfs(&self.store)?;
        let for_anyone = self.reserve.room(&space, Writer::NewWork).unwrap_or(0);
        self.credit.store(for_anyone.min(MEASURE_EVERY).cast_signed(), Ordering::Relaxed);
        self.reserve.room(&space, writer())?;
        Ok(())
    }

    pub(super) fn is_greedy(&self, taken: u64) -> bool {
        rustix::fs::fstatvfs(&self.store).is_ok_and(|space| aenv_store::is_greedy(&space, taken))
    }

    pub(super) fn check_for_new_work(&self) -> io::Result<()> {
        self.reserve.check(&self.store)
    }
}
