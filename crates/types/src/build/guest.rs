//! What a build or a copy asks of a guest's agent: a POST of one line of JSON, a [`Call`].
//!
//! Files travel as a *bundle*: a tar that holds either one file, or `.` and then the contents of a
//! directory.

use serde::{Deserialize, Serialize};

use super::{Filter, ModeChange};

pub const PATH: &str = "/aenv/build/call";
/// In the guest's memory, and emptied when a step is left.
pub const STAGING_DIR: &str = "/dev/.aenv/step";
/// Where a guest has the volume that holds every cache mount.
pub const CACHES_DIR: &str = "/dev/.aenv/caches";
/// The name of an extended attribute follows this in a tar's PAX records.
pub const XATTR_PREFIX: &str = "SCHILY.xattr.";
pub const COPY_NAME: &str = "copy";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Call {
    /// A bundle follows the line.
    Place(Placement),
    /// Answers the bundle of what these patterns match.
    Pack(Vec<String>, Filter),
    /// Readies the guest for a command, and answers an [`Entered`].
    Enter {
        user: String,
        workdir: Option<String>,
        mounts: Vec<StepMount>,
    },
    /// Ends every process, and undoes every mount since.
    Leave(Entered),
    AddUser(NewUser),
    /// Answers a tar of this file or directory under the name [`COPY_NAME`], or 404.
    Export(String),
    /// Such a tar follows the line, and takes the place of this path. Nothing in it is trusted.
    Import(String),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    /// One file takes this very name, unless it is a directory or ends in `/`.
    pub destination: String,
    /// Whose home a relative destination starts at.
    pub user: Option<String>,
    /// `USER[:GROUP]`. Without it, files belong to whom the bundle says.
    pub owner: Option<String>,
    pub mode: ModeChange,
    /// Directories that are there already keep their owner and mode.
    pub spares_directories: bool,
    /// Each file takes the place of whatever has its name, as when `ADD` unpacks an archive.
    pub replaces: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StepMount {
    pub source: MountSource,
    pub target: String,
    pub writable: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MountSource {
    /// What has been placed at this path.
    Placed(String),
    /// A directory in [`CACHES_DIR`], and how it is made if it is new.
    Cache {
        name: String,
        mode: u32,
        uid: u32,
        gid: u32,
    },
    Memory {
        size: Option<String>,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entered {
    /// The ids of the mounts that were there before.
    pub mounts: Vec<u32>,
    /// The mount points that had to be made, in that order.
    pub made: Vec<String>,
}

/// An account that is made unless it exists.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NewUser {
    pub name: String,
    /// It also gets sudo with no password, and `/code`.
    pub privileged: bool,
}
