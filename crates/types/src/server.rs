//! What a server says of itself, of its memory and of its pools.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Platform, SandboxId, SnapshotId};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct ServerInfo {
    pub version: String,
    pub platform: Platform,
    /// A sandbox's ports are at `{port}-{id}.{domain}`. It may end in a port of its own.
    pub domain: String,
    /// Whether it serves HTTPS under that domain.
    pub tls: bool,
}

/// What a node's memory is spent on. Sizes are in bytes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct NodeStatus {
    pub memory_total: u64,
    pub memory_free: u64,
    pub pressure: Pressure,
    /// Starts that wait for memory or for a processor.
    pub waiting: usize,
    pub guests: Vec<GuestStatus>,
    pub pools: Vec<PoolStatus>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Pressure {
    None,
    /// Pools are emptied, and quiet guests give up all of their cache.
    Tight,
    /// New sandboxes are refused too.
    Full,
    /// The idlest sandboxes are put to sleep too.
    Critical,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct GuestStatus {
    pub sandbox: SandboxId,
    /// The process id of its VMM.
    pub pid: u32,
    /// What only this VMM holds, for its guest and for itself.
    pub private_memory: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct PoolStatus {
    /// What its guests were restored from. A pool without one has VMMs that wait for a guest.
    pub snapshot: Option<SnapshotId>,
    pub ready: usize,
    pub wanted: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct PoolSize {
    /// How many guests to keep ready. Absent follows demand.
    pub size: Option<u32>,
    /// Whether the guests are for sandboxes that have a network policy.
    #[serde(default)]
    pub restricted: bool,
}
