//! The free space that is kept on the host's disk, and who may use how much of it.

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::os::fd::AsFd;
use std::path::PathBuf;

use aenv_types::storage::NO_ROOM_HINT;
use aenv_types::{Kind, MIB, Refusable};
use rustix::fs::StatVfs;
use serde::{Deserialize, Serialize};

/// The operator's `--reserve`, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reserve(pub u64);

/// Decides how far into the reserve a write may go.
#[derive(Clone, Copy, Debug)]
pub enum Writer {
    /// Starts, pulls, builds, snapshots and uploads leave all of it.
    NewWork,
    /// A pause may use three quarters. A pause that fails keeps what it has written, so the
    /// last quarter is left for the guests that are still running.
    Pause,
    /// A running guest that has filled so many bytes. The more it has filled, the sooner it must
    /// wait, so a guest that writes little goes on beside one that would fill the disk.
    Guest { taken: u64 },
}

/// Whether a guest that has filled `taken` bytes has more than half of the filesystem that `space`
/// describes. No retry would then find more room, so a full disk is that guest's own fault.
pub fn is_greedy(space: &StatVfs, taken: u64) -> bool {
    taken > space.f_blocks.saturating_mul(space.f_frsize) / 2
}

/// Whether even the reserve is gone. A filesystem refuses writes a little before its last block is used.
pub fn is_full(space: &StatVfs) -> bool {
    space.f_bavail.saturating_mul(space.f_frsize) < 4 * MIB
}

#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("the server's disk is nearly full: {} MiB are free, and it keeps {} MiB in reserve", free / MIB, reserved / MIB)]
pub struct NoRoom {
    free: u64,
    reserved: u64,
}

impl Refusable for NoRoom {
    fn kind(&self) -> Kind {
        Kind::Full
    }

    fn hint(&self) -> Option<String> {
        Some(NO_ROOM_HINT.to_owned())
    }
}

impl From<NoRoom> for io::Error {
    fn from(error: NoRoom) -> Self {
        Self::new(io::ErrorKind::StorageFull, error)
    }
}

impl Reserve {
    /// Returns how many bytes `writer` may still add to the filesystem that `space` describes.
    pub fn room(self, space: &StatVfs, writer: Writer) -> Result<u64, NoRoom> {
        let (Self(reserved), free) = (self, space.f_bavail.saturating_mul(space.f_frsize));
        let floor = match writer {
            Writer::NewWork => reserved,
            Writer::Pause => reserved / 4,
            Writer::Guest { taken } => reserved.min(reserved / 8 + taken),
        };
        free.checked_sub(floor).ok_or(NoRoom { free, reserved })
    }

    /// Refuses new work on the filesystem that `file` is on.
    pub fn check(self, file: impl AsFd) -> io::Result<()> {
        self.room(&rustix::fs::fstatvfs(file)?, Writer::NewWork)?;
        Ok(())
    }

    pub fn guard<F>(self, file: F) -> Guarded<F> {
        Guarded { file, reserve: self }
    }
}

/// A file whose writes fail once they would take from the reserve.
#[derive(Debug)]
pub struct Guarded<F> {
    pub file: F,
    reserve: Reserve,
}

impl<F: Write + AsFd> Write for Guarded<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.reserve.check(&self.file)?;
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

impl<F: Seek> Seek for Guarded<F> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.file.seek(to)
    }
}

/// A directory for the temporary files of downloads and builds.
#[derive(Clone, Debug)]
pub struct Scratch {
    pub dir: PathBuf,
    pub reserve: Reserve,
}

impl Scratch {
    /// A file with no name, which is deleted when it is closed.
    pub fn file(&self) -> io::Result<Guarded<File>> {
        Ok(self.reserve.guard(tempfile::tempfile_in(&self.dir)?))
    }
}
