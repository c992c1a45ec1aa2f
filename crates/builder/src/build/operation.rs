//! What a step does to a disk, and the key under which its result is shared.

use std::collections::BTreeMap;

use aenv_types::build::guest::{NewUser, Placement};
use aenv_types::build::{Filter, Secret};
use aenv_types::{BlobId, Manifest, Team};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{Download, Selection};

/// Raised whenever the same operation would give another disk.
const VERSION: u32 = 2;

/// A disk that the build holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Disk {
    pub(super) layers: Vec<BlobId>,
    pub(super) mib: u32,
    /// What stands for it in keys, and what its results hold: a step's snapshot, or else its layers.
    pub(super) items: Vec<String>,
}

impl Disk {
    pub(super) fn of_layers(layers: Vec<BlobId>, mib: u32) -> Self {
        Self { items: layers.iter().map(ToString::to_string).collect(), layers, mib }
    }

    pub(super) fn of_step(manifest: Manifest) -> Self {
        let items = vec![manifest.id.into()];
        Self { layers: manifest.disk, mib: manifest.machine.disk_mib, items }
    }

    /// The cache key of `work` on this disk. It names the team, as a result can hold its secrets.
    pub(super) fn key(&self, team: &Team, work: &Value) -> String {
        let hash = digest(json!([self.items, self.mib, work]).to_string());
        format!("build {VERSION} {team} {hash}")
    }
}

pub(super) fn digest(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(Sha256::digest(bytes))
}

#[derive(Clone, Debug)]
pub enum Operation {
    Run(Run),
    Copy(Vec<Files>, Placement),
    AddUser(NewUser),
}

#[derive(Clone, Debug, Default)]
pub struct Run {
    pub command: Vec<String>,
    pub user: String,
    /// The working directory, or `None` for the user's home.
    pub workdir: Option<String>,
    pub env: BTreeMap<String, String>,
    pub uncached_env: BTreeMap<String, String>,
    /// Secret variables. Only their names count for the cache, and no log shows their values.
    pub secret_env: BTreeMap<String, Secret>,
    pub mounts: Vec<Mount>,
    pub offline: bool,
}

#[derive(Clone, Debug)]
pub enum Mount {
    /// Files that the step sees at `target`. What it writes there is dropped.
    Files { files: Files, target: String, writable: bool },
    /// A file that holds a secret. The value is in no cache key.
    Secret { value: Secret, target: String, mode: u32, uid: u32, gid: u32 },
    /// A directory that the team's builds share. With `exclusive`, one step has it at a time.
    Cache {
        id: String,
        target: String,
        writable: bool,
        exclusive: bool,
        mode: u32,
        uid: u32,
        gid: u32,
    },
    /// An empty directory in memory.
    Memory { target: String, size: Option<String> },
}

#[derive(Clone, Debug)]
pub enum Files {
    /// Files from a build context. With `unpacks`, a tar stands for its contents.
    Uploaded { selection: Selection, unpacks: bool },
    /// The files that match `patterns` on another disk of the build.
    OnDisk { disk: Disk, patterns: Vec<String>, filter: Filter },
    /// It counts for the cache by its URL and its checksum.
    Download(Download),
    /// One file whose contents are `text`.
    Text { name: String, text: String, mode: u32 },
    /// A directory with nothing in it.
    EmptyDirectory,
}

impl Operation {
    pub(super) fn describe(&self) -> Value {
        match self {
            Self::Run(Run { command, user, workdir, env, secret_env, mounts, offline, .. }) => {
                let mounts: Vec<_> = mounts.iter().map(Mount::describe).collect();
                let secrets = Vec::from_iter(secret_env.keys());
                json!(["run", command, user, workdir, env, secrets, mounts, offline])
            }
            Self::Copy(files, placement) => {
                json!(["copy", Vec::from_iter(files.iter().map(Files::describe)), placement])
            }
            Self::AddUser(user) => json!(["user", user]),
        }
    }

    pub(super) fn files(&self) -> Vec<&Files> {
        match self {
            Self::Run(run) => run.mounts.iter().filter_map(Mount::files).collect(),
            Self::Copy(files, _) => files.iter().collect(),
            Self::AddUser(_) => Vec::new(),
        }
    }
}

impl Mount {
    fn files(&self) -> Option<&Files> {
        if let Self::Files { files, .. } = self { Some(files) } else { None }
    }

    fn describe(&self) -> Value {
        match self {
            Self::Files { files, target, writable } => json!([files.describe(), target, writable]),
            Self::Secret { value: _, target, mode, uid, gid } => {
                json!(["secret", target, mode, uid, gid])
            }
            Self::Cache { id, target, writable, exclusive: _, mode, uid, gid } => {
                json!(["cache", id, target, writable, mode, uid, gid])
            }
            Self::Memory { target, size } => json!(["memory", target, size]),
        }
    }
}

impl Files {
    fn describe(&self) -> Value {
        match self {
            Self::Uploaded { selection, unpacks } => {
                json!(["uploaded", selection.digest(), unpacks])
            }
            Self::OnDisk { disk, patterns, filter } => {
                json!(["disk", disk.items, patterns, filter])
            }
            Self::Download(Download { url, checksum, unpacks }) => {
                json!(["download", url, checksum, unpacks])
            }
            Self::Text { name, text, mode } => json!(["text", name, text, mode]),
            Self::EmptyDirectory => json!("directory"),
        }
    }
}
