//! What the client and the daemon say: one JSON value a line.
//!
//! The daemon opens each connection with a [`Greeting`], whose form never changes. The client
//! then sends one [`Request`] at a time and waits for its [`Reply`]; calls that run at the same
//! time use connections of their own.
//!
//! A daemon outlives the server that started it, so after an upgrade it is older than its client.
//! It refuses a request that it does not know. Any other change needs a new [`VERSION`].

use std::error::Error;
use std::time::Duration;

use aenv_store::{Fault, StoreError};
use aenv_types::disturbance::Disturbance;
use aenv_types::{BlobId, Time, causes, random_hex};
use serde::{Deserialize, Serialize};

use crate::storage::{Answer, Call};

pub(crate) const VERSION: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Greeting {
    pub(crate) version: u32,
}

/// One user's hold on an export. It is random, so it means nothing to a later daemon.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Lease(String);

impl Lease {
    pub(crate) fn random() -> Self {
        Self(random_hex::<16>())
    }
}

/// An export as the daemon lists it. Dropping this releases nothing.
#[derive(Debug, Serialize, Deserialize)]
pub struct Leased {
    pub lease: Lease,
    pub(crate) name: String,
    /// Every layer that the export reads, including those that it has sealed.
    pub layers: Vec<BlobId>,
}

/// A guest's drive with writes that are waiting for room on the host's disk.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Starving {
    pub lease: Lease,
    /// The bytes that releasing it would free.
    pub taken: u64,
    /// How long the oldest of those writes has waited.
    pub waited: Duration,
    /// See [`aenv_store::is_greedy`].
    #[serde(default)]
    pub is_greedy: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Kind {
    /// A guest's drive. Its writes wait while the host has no room for them.
    Drive,
    /// A drive for the host's own work, whose writes fail instead.
    Scratch,
    /// A drive as a ublk device.
    Device,
    Shared,
    Recorder,
    /// A drive on which a capture writes a guest's changed files. The kernel caches what is read.
    Changes,
    /// The files of a disk, as a read-only directory.
    Tree,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Request {
    Export {
        kind: Kind,
        layers: Vec<BlobId>,
        size: u64,
    },
    Seal(Lease),
    Process {
        lease: Lease,
        call: crate::process::Call,
    },
    Release(Lease),
    /// Fails the writes of this export that wait for room, now and later.
    Abandon(Lease),
    Starving,
    /// Lists the disturbances of every export that were last seen at this time or later.
    Disturbances(Time),
    /// Fails if new work would find no room.
    CheckRoom,
    Storage(Call),
    Forget(Vec<BlobId>),
    /// Shuts out every connection that is older than this one.
    TakeOver,
    /// A new server may have other keys to the shared store than the daemon was started with.
    UseVariables(aenv_store::Variables),
    Leases,
    Shutdown,
}

impl Request {
    /// Whether the next daemon may be asked, if this one died with some of it done.
    pub(crate) fn is_repeatable(&self) -> bool {
        matches!(
            self,
            Self::Export { .. }
                | Self::Forget(_)
                | Self::Storage(Call::Sync(_) | Call::Remove(_) | Call::ReadSmall(_))
        )
    }
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Reply {
    Done,
    /// `name` is the name of the file in the mount, or the absolute path of a device or a tree.
    Exported {
        lease: Lease,
        name: String,
    },
    Sealed(Vec<BlobId>),
    /// The daemon's [`DaemonConfig`](crate::DaemonConfig), which may be of another version's form.
    TakenOver(serde_json::Value),
    Leases(Vec<Leased>),
    Starving(Vec<Starving>),
    Disturbances(Vec<(Lease, Disturbance)>),
    Process(serde_json::Value),
    Storage(Answer),
    /// The error with its causes.
    Failed(String),
    /// The error with its causes, where its kind of [`Fault`] is known.
    Faulted {
        fault: Fault,
        blob: Option<BlobId>,
        message: String,
    },
}

impl Reply {
    pub(crate) fn failure(error: &(dyn Error + 'static)) -> Self {
        let blob = StoreError::within(error).and_then(StoreError::blob).cloned();
        match Fault::of(error) {
            Some(fault) => Self::Faulted { fault, blob, message: causes(error) },
            None => Self::Failed(causes(error)),
        }
    }
}

pub(crate) fn encode(message: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(message).expect("every message has a JSON form");
    line.push(b'\n');
    line
}
