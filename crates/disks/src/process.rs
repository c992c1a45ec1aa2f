//! The calls by which the daemon reads and writes a VMM's memory, as they cross the socket.

use aenv_types::MemoryRegion;
use serde::{Deserialize, Serialize};

/// `mapped` counts the recorder's bottom layers that the process has mapped as a file.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Call {
    Record { pid: u32, address: u64, ranges: Vec<(u64, u64)>, mapped: usize },
    Overlay { pid: u32, regions: Vec<MemoryRegion>, mapped: usize },
    MeasureOverlay { mapped: usize },
    PageOut,
}
