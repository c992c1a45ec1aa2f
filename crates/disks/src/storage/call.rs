//! The daemon's calls about blobs, as they cross the socket.

use std::ffi::OsString;

use aenv_store::{Listed, RemoteBlob, Usage};
use aenv_types::BlobId;
use aenv_types::peers::{Membership, Peer, Portion};
use serde::{Deserialize, Serialize};

/// Paths are absolute, and are `OsString`s because JSON takes no other that is not UTF-8.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Call {
    Sync(Vec<BlobId>),
    Upload(Vec<BlobId>),
    UploadCopy(Vec<BlobId>),
    ReadSmall(BlobId),
    Remove(Vec<BlobId>),
    RemoveStored(Vec<BlobId>),
    List,
    ListLocal,
    Usage,
    Verify(BlobId),
    Merge {
        layers: Vec<BlobId>,
        into: BlobId,
        bottom: bool,
    },
    CopyOut {
        blob: BlobId,
        path: OsString,
    },
    Flatten {
        layers: Vec<BlobId>,
        size: u64,
        path: OsString,
    },
    Overlaybd {
        layers: Vec<BlobId>,
        bottom: bool,
        size: u64,
        uuid: BlobId,
        path: OsString,
    },
    StackSize(Vec<BlobId>),
    Link(BlobId, RemoteBlob),
    Linked(BlobId),
    /// The trace belongs to the connection, and ends with it.
    StartTrace(Vec<BlobId>),
    FinishTrace(BlobId),
    Prefetch(BlobId),
    Warm(Vec<BlobId>),
    SetPeers(Membership, Vec<Peer>),
    Serve(BlobId, Portion),
    Cached,
    Evict(Vec<BlobId>),
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Answer {
    Done,
    /// The bytes follow the reply's line, unencoded: a VMM's device state is on a start's path.
    Bytes {
        length: usize,
        #[serde(skip)]
        bytes: Vec<u8>,
    },
    Listed(Vec<Listed>),
    Blobs(Vec<BlobId>),
    Usage(Usage),
    Size(u64),
    Descriptor {
        size: u64,
        digest: String,
    },
    Linked(Option<RemoteBlob>),
}
