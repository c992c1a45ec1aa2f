//! Checkpoints, and the trees that they and forks make.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::sandbox::Settings;
use crate::{CheckpointId, SandboxId, SnapshotId, Team, TemplateId};

/// Where a sandbox stands in its tree.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Lineage {
    /// Absent for the tree's first sandbox.
    pub tree: Option<SandboxId>,
    /// The last checkpoint that its state has passed through, which may have been deleted since.
    pub checkpoint: Option<CheckpointId>,
    /// The sandbox that it began as a copy of. A fork of a checkpoint has none.
    pub forked_from: Option<SandboxId>,
}

/// What its owner says of a new checkpoint.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NewCheckpoint {
    /// A checkpoint that has a name is kept until it is deleted.
    pub name: Option<String>,
    pub labels: BTreeMap<String, String>,
}

/// The part of a checkpoint that any key of its team may read.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct CheckpointInfo {
    #[serde(rename = "checkpointID")]
    pub id: CheckpointId,
    #[serde(rename = "treeID")]
    pub tree: SandboxId,
    #[serde(rename = "parentID")]
    pub parent: Option<CheckpointId>,
    #[serde(rename = "sandboxID")]
    pub sandbox: SandboxId,
    pub name: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub created_at: DateTime<Utc>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub info: CheckpointInfo,
    pub team: Team,
    pub snapshot: SnapshotId,
    /// Its forks inherit this, `alias` and `settings`.
    pub template: TemplateId,
    pub alias: Option<String>,
    pub settings: Settings,
}

/// A tree's checkpoints and sandboxes, each oldest first.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Tree {
    #[serde(rename = "treeID")]
    pub id: SandboxId,
    pub checkpoints: Vec<CheckpointInfo>,
    pub sandboxes: Vec<Leaf>,
    /// It has more sandboxes than these.
    pub truncated: bool,
}

impl Tree {
    pub const MOST_CHECKPOINTS: u32 = 10_000;
    pub const MOST_LISTED: u32 = 10_000;
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Leaf {
    #[serde(rename = "sandboxID")]
    pub id: SandboxId,
    pub paused: bool,
    #[serde(rename = "checkpointID")]
    pub checkpoint: Option<CheckpointId>,
    pub forked_from: Option<SandboxId>,
}

/// What deleting a subtree has removed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Pruned {
    pub checkpoints: usize,
    pub sandboxes: usize,
}

/// The files that differ between two disks, in the order of a walk by name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Diff {
    pub changes: Vec<Change>,
    /// There are more than fit in a reply.
    pub truncated: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Change {
    pub path: String,
    pub change: ChangeKind,
    pub directory: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ChangeKind {
    Added,
    Removed,
    /// Its content, type, mode or owner has changed.
    Modified,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Rollback {
    #[serde(rename = "checkpointID")]
    pub checkpoint: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CheckpointFork {
    /// How many sandboxes to start, up to 1,000.
    pub count: Option<u32>,
    /// The children's timeout, in seconds.
    pub timeout: Option<u32>,
    /// Metadata that is laid over what the children inherit.
    pub metadata: Option<BTreeMap<String, String>>,
}
