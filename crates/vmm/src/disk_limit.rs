//! The operator's limit on a guest's disks. The VMM keeps to it, and not the disk daemon, because
//! only the VMM can lift it in order to drain its I/O for a capture.

use std::num::NonZeroU64;

/// The rate limit of each writable disk, for reads and writes together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DiskLimit {
    pub bytes_per_second: Option<NonZeroU64>,
    pub operations_per_second: Option<NonZeroU64>,
}

impl DiskLimit {
    /// Returns the bytes and the operations per second. Both runtimes take zero for no limit.
    pub(crate) fn rates(self) -> [u64; 2] {
        [self.bytes_per_second, self.operations_per_second].map(|it| it.map_or(0, Into::into))
    }
}
