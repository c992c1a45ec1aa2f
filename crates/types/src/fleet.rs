//! The nodes of a cluster.

use std::time::Instant;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Cached, NodeId, Platform, SandboxId};

/// With it an administrator's request goes to the node of this name or id.
pub const NODE_HEADER: &str = "aenv-node";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct NodeEntry {
    pub id: NodeId,
    pub name: String,
    /// The host and port at which gateways and nodes reach it.
    pub address: String,
    pub state: NodeState,
    /// An operator has told it to take no sandboxes.
    pub drained: bool,
    /// It is dead, and sure to be serving no sandbox that may resume elsewhere.
    pub fenced: bool,
    /// An operator has said that it will not be back.
    pub given_up: bool,
    pub lease_ms: i64,
    /// The time since it last renewed its lease, by the database's clock.
    pub silent_ms: i64,
    /// A number that grows with each renewal.
    pub renewals: i64,
    /// Absent until it has first been ready.
    pub report: Option<Report>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum NodeState {
    Starting,
    Ready,
    /// It is moving its sandboxes away in order to stop.
    Leaving,
    Stopped,
    /// Its lease ran out.
    Dead,
}

impl NodeState {
    pub const ALL: [Self; 5] =
        [Self::Starting, Self::Ready, Self::Leaving, Self::Stopped, Self::Dead];

    pub fn name(self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Ready => "ready",
            Self::Leaving => "leaving",
            Self::Stopped => "stopped",
            Self::Dead => "dead",
        }
    }

    /// Whether its sandboxes are still its own to keep or give away.
    pub fn is_live(self) -> bool {
        !matches!(self, Self::Stopped | Self::Dead)
    }
}

/// What a node's lease allows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Standing {
    /// After this, a sandbox that may resume elsewhere must not run here.
    pub until: Instant,
    /// It is drained or leaving, and takes no new sandbox.
    pub is_closed: bool,
}

/// What a node says of itself with each renewal. Sizes are in bytes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[schema(as = NodeReport)]
pub struct Report {
    pub version: String,
    /// What its guests run on, unless they need another.
    pub platform: Platform,
    /// The other platforms whose saved memory it can load.
    #[serde(default)]
    pub other_platforms: Vec<Platform>,
    pub cpus: u32,
    pub memory_total: u64,
    pub memory_free: u64,
    /// How many more starts it would admit at once.
    pub room: u32,
    /// Sandboxes that have a VMM.
    pub running: u32,
    /// Starts that wait for memory or for a processor.
    #[serde(default)]
    pub waiting: u32,
    pub cached: Cached,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Drained {
    pub moved: u32,
    /// The sandboxes that could not be moved, each with the reason.
    pub stayed: Vec<(SandboxId, String)>,
}
