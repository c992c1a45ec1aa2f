//! What members ask of a node about its sandboxes. Users' own requests are passed on as they are.

use std::time::Duration;

use aenv_store::{Dialer, PeerError};
use aenv_types::checkpoint::Lineage;
use aenv_types::peers::Peer;
use aenv_types::sandbox::Settings;
use aenv_types::{Manifest, NodeId, SandboxId, Team, TemplateId};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Takes a [`Call`] by POST. A later form of the calls gets another path.
pub const CALL_PATH: &str = "/aenv/cluster/v1";
const MOST_ANSWER_BYTES: usize = 16 << 20;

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
    Start(Box<Child>),
    Act(SandboxId, Act),
    /// Gives the id of a snapshot of it, which lasts until its next capture.
    Capture(SandboxId),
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

#[derive(Clone, Debug)]
pub struct Caller(pub(crate) Dialer);

impl Caller {
    pub async fn ask<T: DeserializeOwned>(
        &self,
        peer: &Peer,
        call: &Call,
        limit: Duration,
    ) -> Result<T, PeerError> {
        let answer = self.0.post((peer, CALL_PATH), call, limit, MOST_ANSWER_BYTES).await?;
        serde_json::from_slice(&answer).map_err(|error| PeerError::Failed(error.to_string()))
    }
}
