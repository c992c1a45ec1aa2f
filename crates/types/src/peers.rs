//! The one protocol between the members of a cluster. Users' own requests are passed on as they are.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::checkpoint::Lineage;
use crate::sandbox::Settings;
use crate::storage::Level;
use crate::{BlobId, Manifest, NodeId, SandboxId, SnapshotId, Team, TemplateId};

/// Takes a [`Call`] by POST.
pub const CALL_PATH: &str = "/aenv/cluster/v1";

/// A live node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Peer {
    pub id: NodeId,
    /// `HOST:PORT`.
    pub address: String,
}

/// Who a node is, and its proof of that in PEM.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Membership {
    pub node: NodeId,
    pub authority: String,
    pub certificate: String,
    pub key: String,
    /// The name that every node's certificate has, whatever its address.
    pub server_name: String,
}

impl fmt::Debug for Membership {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Membership").field("node", &self.node).finish_non_exhaustive()
    }
}

/// What one member asks of a node. A node that does not know a call says so, so calls can be added.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Call {
    /// Whether it is this node, and is cut off from the database too.
    Uphold(NodeId),
    /// Gives the id back if that sandbox is running there.
    Find(SandboxId),
    /// Gives the id of the running sandbox whose token signed this query.
    FindSigner {
        query: String,
        writes: bool,
    },
    /// The sandbox has become this node's.
    Attend {
        sandbox: SandboxId,
        wake: bool,
    },
    /// Hand a paused sandbox to another node.
    Give {
        sandbox: SandboxId,
        to: NodeId,
    },
    /// Move every sandbox away.
    Drain,
    /// Start one child of a fork.
    Start(Box<Child>),
    Act(SandboxId, Act),
    /// Gives the id of a snapshot of it, which lasts until its next capture.
    Capture(SandboxId),

    /// Gives the bytes of a part of a blob. All other calls give JSON.
    Read(BlobId, Portion),
    /// Bring a snapshot that this node wrote to a level, ahead of others.
    Raise(SnapshotId, Level),
    /// Store a layer that this node made, and that no snapshot may have yet.
    Upload(BlobId),
    Usage,
    Collect,
    /// Check the local files of these blobs.
    Verify(Vec<BlobId>),
    Prefetch {
        snapshot: SnapshotId,
        whole: bool,
    },
}

/// What is done to a sandbox on behalf of a request that is not about it alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Act {
    Pause,
    Kill,
    /// End it, as the lease of its run has run out.
    Abandon,
}

/// A sandbox to start from a capture that the caller is holding.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Child {
    pub team: Team,
    pub template: TemplateId,
    pub alias: Option<String>,
    pub manifest: Manifest,
    pub settings: Settings,
    pub lineage: Lineage,
    /// Its idempotency key.
    pub key: Option<String>,
}

/// A part of a blob that is in the shared store.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Portion {
    /// The table and the footer of its packed form.
    Tail,
    /// The plain bytes of these chunks.
    Chunks(Range<u64>),
}

/// An answer's last byte says whether the others are a result or the reason that there is none.
pub fn encode_answer(answer: Result<Vec<u8>, String>) -> Vec<u8> {
    let failed = answer.is_err();
    let mut bytes = answer.unwrap_or_else(String::into_bytes);
    bytes.push(failed.into());
    bytes
}

/// `None` if it is no answer at all.
pub fn decode_answer(mut bytes: Vec<u8>) -> Option<Result<Vec<u8>, String>> {
    match bytes.pop()? {
        0 => Some(Ok(bytes)),
        1 => Some(Err(String::from_utf8_lossy(&bytes).into_owned())),
        _ => None,
    }
}
