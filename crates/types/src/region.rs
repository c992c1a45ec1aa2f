//! Where a guest's memory is in its VMM.

use serde::{Deserialize, Serialize};

/// `length` bytes of a guest's memory file, from `offset`, that a process has mapped at `address`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemoryRegion {
    pub offset: u64,
    pub length: u64,
    pub address: u64,
}
