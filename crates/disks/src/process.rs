//! The calls by which the daemon reads and writes a VMM's memory, and their client's side.

use std::ops::Range;

use aenv_types::MemoryRegion;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::protocol::{self, Reply, pairs};
use crate::{DisksError, Export};

/// `mapped` counts the recorder's bottom layers that the process has mapped as a file.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Call {
    Record { pid: u32, address: u64, ranges: Vec<(u64, u64)>, mapped: usize },
    Overlay { pid: u32, regions: Vec<MemoryRegion>, mapped: usize },
    MeasureOverlay { mapped: usize },
    PageOut,
}

impl Export {
    /// For a recorder: reads `ranges` of the memory of process `pid`, and records them at the
    /// same offsets, less the pages that its layers above the `mapped` bottom ones have already.
    /// The ranges are offsets from `address`, page-aligned and ascending.
    ///
    /// After a failure some of the pages may have been recorded.
    pub async fn record_process(
        &self,
        pid: u32,
        address: u64,
        ranges: &[Range<u64>],
        mapped: usize,
    ) -> Result<(), DisksError> {
        self.ask(Call::Record { pid, address, ranges: pairs(ranges), mapped }).await
    }

    /// For a recorder: writes what it has above its `mapped` bottom layers into process `pid`,
    /// whose `regions` must cover all of the memory.
    pub async fn overlay_process(
        &self,
        pid: u32,
        regions: Vec<MemoryRegion>,
        mapped: usize,
    ) -> Result<(), DisksError> {
        self.ask(Call::Overlay { pid, regions, mapped }).await
    }

    /// How much [`Export::overlay_process`] would write.
    pub async fn bytes_above(&self, mapped: usize) -> Result<u64, DisksError> {
        self.ask(Call::MeasureOverlay { mapped }).await
    }

    /// Has what was written since the last seal leave the host's page cache, in the background.
    pub async fn page_out(&self) -> Result<(), DisksError> {
        self.ask(Call::PageOut).await
    }

    async fn ask<T: DeserializeOwned>(&self, call: Call) -> Result<T, DisksError> {
        match self.call(protocol::Request::Process { lease: self.lease.clone(), call }).await? {
            Reply::Process(answer) => {
                serde_json::from_value(answer).map_err(|_| DisksError::Unexpected)
            }
            _ => Err(DisksError::Unexpected),
        }
    }
}
