//! Refusing work before the disk is full, so that what runs can still be written and paused.

use aenv_store::{NoRoom, Writer};

use super::depot::Depot;
use crate::parts::Parts;

impl Depot {
    /// It is one system call. If that fails, so will the work, with a better error.
    pub fn check_room(&self, writer: Writer) -> Result<(), NoRoom> {
        let Ok(space) = rustix::fs::statvfs(&self.config.dir) else { return Ok(()) };
        self.config.reserve.room(&space, writer).map(drop)
    }
}

impl Parts {
    /// Refuses new work if no more than the reserve is free.
    pub(crate) fn check_room(&self) -> Result<(), NoRoom> {
        self.keeper.depot.check_room(Writer::NewWork)
    }

    pub(crate) fn check_room_to_pause(&self) -> Result<(), NoRoom> {
        self.keeper.depot.check_room(Writer::Pause)
    }
}
