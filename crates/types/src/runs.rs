//! Runs: the sandboxes of a team that have one value for [`RUN_KEY`] in their metadata.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::SandboxId;

pub const RUN_KEY: &str = "run";

/// A run that has a sandbox or a lease.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct RunSummary {
    pub name: String,
    pub running: i64,
    pub paused: i64,
    pub lease_seconds: Option<i64>,
}

/// The outcome of pausing or deleting a run.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Swept {
    pub done: usize,
    /// The sandboxes that were left as they were, each with the reason.
    pub failed: BTreeMap<SandboxId, String>,
    /// How many checkpoints were deleted, if that was asked for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checkpoints: Option<usize>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RunLease {
    pub seconds: u32,
}
