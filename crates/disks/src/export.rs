//! The ways in which a guest's disk reaches its VMM.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DiskExport {
    Fuse,
    Ublk,
}
