//! Keeping guests from the last of the host's disk, which running sandboxes need in order to pause.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};

use aenv_types::MIB;
use rustix::io::Errno;

use crate::Volume;

/// Empty files take no space, so this part of the inodes is kept too.
const INODES_PER_RESERVED: u64 = 50;

#[derive(Debug, Default)]
pub(crate) struct Reserve {
    bytes: u64,
    /// So that it is logged once each time.
    reached: AtomicBool,
}

impl Reserve {
    pub fn of(bytes: u64) -> Self {
        Self { bytes, reached: AtomicBool::new(false) }
    }
}

impl Volume {
    pub(crate) fn check_room(&self) -> io::Result<()> {
        let space = rustix::fs::fstatvfs(&self.root)?;
        let free = space.f_bavail * space.f_frsize;
        let reached =
            free < self.reserve.bytes || space.f_favail < space.f_files / INODES_PER_RESERVED;
        if !self.reserve.reached.swap(reached, Ordering::Relaxed) && reached {
            let (volume, mib, inodes) = (&self.id, free / MIB, space.f_favail);
            tracing::warn!(%volume, "refusing guests' writes to volumes: {mib} MiB and {inodes} inodes are free");
        }
        if reached { Err(Errno::NOSPC.into()) } else { Ok(()) }
    }
}
