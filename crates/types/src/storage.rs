//! How safe a capture is, and the messages of the store's routes.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::AddAssign;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{BlobId, NodeId, SandboxId, SnapshotId};

/// What a snapshot survives. Each level includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    /// Nothing: the host went down before it was synced, so any part of it may be missing.
    Torn,
    /// A crash of any aenv process.
    Written,
    /// A loss of power.
    Synced,
    /// The loss of the node's own blobs.
    Stored,
}

impl Level {
    pub fn name(self) -> &'static str {
        match self {
            Self::Torn => "torn",
            Self::Written => "written",
            Self::Synced => "synced",
            Self::Stored => "stored",
        }
    }
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Takes only the levels that can be waited for.
impl FromStr for Level {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut levels = [Self::Written, Self::Synced, Self::Stored].into_iter();
        levels.find(|level| level.name() == text).ok_or("a level is written, synced or stored")
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Safety {
    pub snapshot: SnapshotId,
    pub level: Level,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Tally {
    pub blobs: u64,
    pub bytes: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Usage {
    /// Where blobs are uploaded to, if anywhere.
    pub shared_store: Option<String>,
    pub local: Tally,
    /// The local blobs that snapshots are waiting to have uploaded.
    pub pending: Tally,
    /// The blobs in the shared store, with their size before compression.
    pub stored: Tally,
    /// What has been uploaded since the server started, after compression.
    pub uploaded_bytes: u64,
    /// Why uploads are failing, if they are.
    pub upload_problem: Option<String>,
    pub cache: CacheUsage,
    /// The free space on the filesystem of the local blobs.
    pub free_bytes: u64,
    /// With less free than this, new work is refused.
    pub reserved_bytes: u64,
    /// In a cluster, what each live node has, or `None` if it did not answer. The rest is their sum.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schema(no_recursion, value_type = BTreeMap<NodeId, Usage>)]
    pub nodes: BTreeMap<NodeId, Option<Usage>>,
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.blobs += other.blobs;
        self.bytes += other.bytes;
    }
}

impl Usage {
    /// Counts a node's own share in.
    pub fn add_node(&mut self, node: NodeId, usage: Option<Self>) {
        if let Some(usage) = &usage {
            self.local += usage.local;
            self.pending += usage.pending;
            self.uploaded_bytes += usage.uploaded_bytes;
            self.free_bytes += usage.free_bytes;
            self.reserved_bytes += usage.reserved_bytes;
            if let Some(problem) = &usage.upload_problem {
                self.upload_problem = Some(format!("on node {node}: {problem}"));
            }
            let (sum, cache) = (&mut self.cache, usage.cache);
            sum.bytes += cache.bytes;
            sum.limit_bytes += cache.limit_bytes;
            sum.hits += cache.hits;
            sum.misses += cache.misses;
            sum.requests += cache.requests;
            sum.fetched_bytes += cache.fetched_bytes;
            sum.peer_bytes += cache.peer_bytes;
        }
        self.nodes.insert(node, usage);
    }
}

/// The state of the cache. Its counts begin when the server starts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct CacheUsage {
    pub bytes: u64,
    pub limit_bytes: u64,
    pub hits: u64,
    pub misses: u64,
    pub requests: u64,
    /// What was fetched from the shared store and from registries.
    pub fetched_bytes: u64,
    /// What was fetched from other nodes.
    #[serde(default)]
    pub peer_bytes: u64,
}

/// What a collection deleted, besides what had already gone in the background.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Collected {
    /// The names or ids of the templates that expired.
    pub expired: Vec<String>,
    pub local: Tally,
    pub shared: Tally,
    /// How many blobs were left because a newer catalog than this one may need them.
    #[serde(default)]
    pub unknown: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Verified {
    pub checked: u64,
    pub bad: Vec<BadBlob>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct BadBlob {
    pub blob: BlobId,
    pub problem: String,
    /// Such as `sandbox ID` or `template NAME:TAG`.
    pub needed_by: Vec<String>,
}

/// When a template that nobody starts is deleted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Expiry {
    /// As the server's `--expire-unused` says.
    Default,
    Never,
    AfterSeconds(u32),
}

/// What one template, run or tree of checkpoints keeps in the store.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Holding {
    pub kind: HoldingKind,
    pub name: String,
    /// The size of all that it needs, including what it shares with others.
    pub bytes: u64,
    /// The size of what nothing else needs, which deleting it would free.
    pub own_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum HoldingKind {
    Template,
    Snapshot,
    /// A run's sandboxes and checkpoints.
    Run,
    /// A tree's sandboxes and checkpoints. A sandbox that is in no run counts as a tree.
    Tree,
}

/// What a user can do about a disk that is full.
pub const NO_ROOM_HINT: &str =
    "delete sandboxes, snapshots or templates; `aenv df --verbose` shows what takes the space";

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct LevelsRequest {
    pub sandboxes: Vec<SandboxId>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct VerifyRequest {
    #[serde(default)]
    pub templates: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct PrefetchRequest {
    #[serde(default)]
    pub whole: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewExpiry {
    pub expiry: Expiry,
}

/// The reply to an import.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Imported {
    #[serde(rename = "snapshotID")]
    pub snapshot_id: String,
}
