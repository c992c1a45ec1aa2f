//! What an instruction asks of the builder, with every variable expanded and every path absolute.

use std::collections::BTreeMap;

use aenv_types::build::ModeChange;

use crate::Origin;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    Run(Run),
    Copy(Copy),
    /// Makes the working directory, for the current user.
    MakeDirectory(String),
    /// It has changed the scope, and nothing on the disk.
    Nothing,
    /// It means nothing for a sandbox.
    Inert,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Run {
    pub command: Vec<String>,
    /// The text of the program that `command` names, if it is a here-document.
    pub script: Option<String>,
    /// `ENV` over `ARG`.
    pub env: BTreeMap<String, String>,
    /// Variables that do not count for the cache.
    pub proxies: BTreeMap<String, String>,
    pub mounts: Vec<Mount>,
    pub network: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mount {
    pub kind: MountKind,
    /// Absent for a secret that is only a variable.
    pub target: Option<String>,
    pub writable: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MountKind {
    /// Without `from`, of the context.
    Bind {
        from: Option<Origin>,
        source: String,
    },
    Cache {
        id: String,
        exclusive: bool,
        mode: u32,
        uid: u32,
        gid: u32,
    },
    Secret {
        id: String,
        variable: Option<String>,
        required: bool,
        mode: u32,
        uid: u32,
        gid: u32,
    },
    Memory {
        size: Option<String>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Copy {
    pub sources: Vec<Source>,
    /// It ends in `/` if it must be a directory.
    pub destination: String,
    pub owner: Option<String>,
    pub mode: ModeChange,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    /// With `unpacks`, tar archives stand for their contents.
    Context {
        patterns: Vec<String>,
        unpacks: bool,
    },
    Other {
        from: Origin,
        patterns: Vec<String>,
    },
    Text {
        name: String,
        text: String,
    },
}
