//! Copying files into a sandbox, on the server.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub const MOST_PATHS: usize = 100;
/// The most that the files of one copy may hold together.
pub const MOST_BYTES: u64 = 16 << 30;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CopyRequest {
    pub from: CopySource,
    pub paths: Vec<CopyPath>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum CopySource {
    /// A sandbox, as it is at the time of the call.
    Sandbox(String),
    Checkpoint(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CopyPath {
    pub path: String,
    /// The path that the copy replaces. The default is `path`.
    pub to: Option<String>,
}

impl CopyPath {
    pub fn destination(&self) -> &str {
        self.to.as_deref().unwrap_or(&self.path)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Copied {
    /// The paths that the source does not have. Their destinations are as they were.
    pub missing: Vec<String>,
    /// What the copies lack, up to [`MOST_DROPPED`] for each path.
    pub dropped: Vec<Dropped>,
}

pub const MOST_DROPPED: usize = 100;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Dropped {
    /// The file's path in the destination.
    pub path: String,
    /// Such as `the set-uid bit`.
    pub what: String,
}
