//! Refusing new work before the disk is full, so that what runs can still be written and paused.

use aenv_types::MIB;

use super::depot::Depot;
use crate::parts::Parts;

#[derive(Debug, thiserror::Error)]
#[error("the server's disk is nearly full: {} MiB are free, and it keeps {} MiB in reserve", free / MIB, reserved / MIB)]
pub struct NoRoom {
    free: u64,
    reserved: u64,
}

impl NoRoom {
    pub const HINT: &str =
        "delete sandboxes, snapshots or templates; `aenv df` shows what takes the space";
}

impl Depot {
    /// It is one system call. If that fails, so will the work, with a better error.
    pub fn check_room(&self) -> Result<(), NoRoom> {
        let reserved = self.config.reserved_bytes;
        match rustix::fs::statvfs(&self.config.dir).map(|space| space.f_bavail * space.f_frsize) {
            Ok(free) if free < reserved => Err(NoRoom { free, reserved }),
            _ => Ok(()),
        }
    }
}

impl Parts {
    /// For work that writes much before it starts a guest.
    pub(crate) fn check_room(&self) -> Result<(), NoRoom> {
        self.keeper.depot.check_room()
    }
}
