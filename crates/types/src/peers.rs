//! What the nodes of a cluster ask of each other's storage, and how they reach each other.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::storage::Level;
use crate::{BlobId, NodeId, SnapshotId};

/// Takes a [`PeerCall`] by POST. A later form of the calls gets another path.
pub const PEER_PATH: &str = "/aenv/peer/v1";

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

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PeerCall {
    /// Gives bytes. The others give JSON.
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
