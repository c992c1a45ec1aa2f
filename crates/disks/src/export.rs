//! The ways in which a guest's disk reaches its VMM.

pub use aenv_ublk::UblkError;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DiskExport {
    /// A file in the daemon's mount.
    Fuse,
    /// A block device.
    Ublk,
}

impl DiskExport {
    /// Fails if a daemon on this host cannot export disks this way. A running daemon has FUSE.
    pub fn check(self) -> Result<(), UblkError> {
        match self {
            Self::Fuse => Ok(()),
            Self::Ublk => aenv_ublk::probe(),
        }
    }
}
