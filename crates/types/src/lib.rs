//! Ids, the snapshot manifest and the messages that cross a boundary.
#![forbid(unsafe_code)]

pub mod access;
pub mod agent;
pub mod archive;
pub mod build;
mod cached;
mod cause;
pub mod checkpoint;
pub mod commands;
pub mod connect;
pub mod copy;
pub mod disturbance;
pub mod e2b;
pub mod end;
pub mod event;
pub mod fleet;
pub mod forward;
pub mod history;
mod host_traits;
mod id;
pub mod image;
mod manifest;
pub mod network;
pub mod peers;
pub mod pull;
pub mod refusal;
mod region;
pub mod runs;
pub mod sandbox;
pub mod server;
pub mod storage;
mod team;

pub use cached::{Cached, Wanted};
pub use cause::causes;
pub use host_traits::HostTraits;
pub use id::{
    BlobId, BuildId, CheckpointId, InvalidId, KeyId, NodeId, SandboxId, SnapshotId, TemplateId,
    VolumeId, random_bytes, random_hex,
};
pub use manifest::{
    Defaults, Drive, Machine, Manifest, Memory, Platform, RuntimeKind, Startup, System,
};
pub use refusal::{Blame, Kind, Refusable, Refusal};
pub use region::MemoryRegion;
pub use team::{InvalidTeam, Team};

/// Bytes in a mebibyte.
pub const MIB: u64 = 1 << 20;
/// Bytes in a page of guest memory.
pub const PAGE_SIZE: u64 = 4096;

pub type Time = chrono::DateTime<chrono::Utc>;

/// The time to the microsecond, which is what the catalog keeps and what clients can give back.
pub fn now() -> Time {
    chrono::SubsecRound::trunc_subsecs(chrono::Utc::now(), 6)
}
