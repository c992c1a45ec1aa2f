//! Files into and out of a sandbox as a tar, with the meaning that `docker cp` has.

use serde::{Deserialize, Serialize};

/// A route of the agent. The query has `path`. GET answers a tar of it, and HEAD only the header
/// [`STAT_HEADER`]. PUT unpacks a tar into that directory. With `owner` the files become that user's,
/// and with `replaces` a file may take the place of a directory.
pub const PATH: &str = "/archive";
/// A [`Stat`], as JSON in base64.
pub const STAT_HEADER: &str = "aenv-stat";

/// A file, in the form of Docker's Engine API.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Stat {
    pub name: String,
    pub size: u64,
    /// The bits of Go's `FileMode`.
    pub mode: u32,
    pub mtime: crate::Time,
    /// The absolute path that a symbolic link leads to. It is empty for any other file.
    pub link_target: String,
}
