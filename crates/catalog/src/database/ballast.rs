//! Disk space that is set aside for SQLite, so that a deletion can be recorded on a full disk.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;

use aenv_types::MIB;
use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, fallocate, fstatvfs};

const SIZE: u64 = 16 * MIB;
/// With less than this free, a transaction and the checkpoint after it may not fit.
const SHORT: u64 = 8 * MIB;

#[derive(Debug)]
pub(super) struct Ballast {
    /// The file has no name, so its space is free again when the process ends.
    file: File,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    bytes: u64,
    loans: usize,
}

/// The ballast takes its space back when the last loan is dropped.
#[derive(Debug)]
pub(super) struct Loan(Arc<Ballast>);

impl Ballast {
    pub fn in_dir(dir: &Path) -> io::Result<Arc<Self>> {
        let ballast = Self { file: tempfile::tempfile_in(dir)?, state: Mutex::default() };
        ballast.fill(&mut ballast.state.lock());
        Ok(ballast.into())
    }

    /// Frees the space for one transaction, if the disk is short of it.
    pub fn lend(self: &Arc<Self>) -> Loan {
        let mut state = self.state.lock();
        state.loans += 1;
        let is_short = fstatvfs(&self.file).is_ok_and(|it| it.f_bavail * it.f_frsize < SHORT);
        if is_short && self.file.set_len(0).is_ok() {
            state.bytes = 0;
        }
        Loan(Arc::clone(self))
    }

    /// Takes as much of its size as the disk has.
    fn fill(&self, state: &mut State) {
        const STEP: u64 = MIB / 4;
        while state.bytes < SIZE
            && fallocate(&self.file, FallocateFlags::empty(), state.bytes, STEP).is_ok()
        {
            state.bytes += STEP;
        }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.loans -= 1;
        if state.loans == 0 {
            self.0.fill(&mut state);
        }
    }
}
