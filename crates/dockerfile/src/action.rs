//! What an instruction asks of the builder, with every variable expanded and every path absolute.

use std::collections::BTreeMap;

use aenv_types::build::{Filter, ModeChange};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    Run(Run),
    Copy(Copy),
    /// Makes the working directory, for the current user.
    MakeDirectory(String),
    /// The instruction has changed the scope, and nothing on the disk.
    Nothing,
    /// The instruction means nothing for a sandbox, as `EXPOSE` does.
    Inert,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Run {
    pub command: Vec<String>,
    /// The text of the program that `command` names, if it is a here-document.
    pub script: Option<String>,
    /// The command's variables. Of an `ENV` and an `ARG` with one name, the later counts.
    pub env: BTreeMap<String, String>,
    /// Variables that do not count for the cache.
    pub proxies: BTreeMap<String, String>,
    pub mounts: Vec<Mount>,
    pub network: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mount {
    pub kind: MountKind,
    /// The path to mount at. A secret that is only a variable has none.
    pub target: Option<String>,
    pub writable: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MountKind {
    /// Mounts `source` from a stage or an image or, without `from`, from the build context.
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
    /// The destination ends in `/` if it must be a directory.
    pub destination: String,
    pub owner: Option<String>,
    pub mode: ModeChange,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    /// Files of the build context. With `unpacks`, tar archives stand for their contents.
    Context {
        patterns: Vec<String>,
        filter: Filter,
        unpacks: bool,
    },
    Url {
        url: String,
        /// A SHA-256 in hexadecimal.
        checksum: Option<String>,
        unpacks: bool,
    },
    Other {
        from: Origin,
        patterns: Vec<String>,
        filter: Filter,
    },
    Text {
        name: String,
        text: String,
    },
}

/// What a stage starts from, or copies from.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    Scratch,
    /// An earlier stage, by its position among all stages.
    Stage(usize),
    /// A template or an image.
    Named(String),
}
