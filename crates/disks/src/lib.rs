//! The daemon that exports layer stacks as files, and its client.
//!
//! The daemon ([`run_daemon`]) is a process of its own, so that guests keep their disks and
//! memory while the server is away. The server drives it through [`Disks`].
#![forbid(unsafe_code)]

mod client;
mod config;
mod daemon;
pub mod export;
mod import;
mod process;
mod protocol;
mod run_dir;
mod source;
mod storage;

pub use aenv_layers::Descriptor;
pub use aenv_store::{
    DEFAULT_CACHE_SIZE, Fault, InvalidLocation, Listed, Location, MIN_CACHE_SIZE, OpenError,
    RemoteBlob, Reserve, Scratch, SharedStore, Usage,
};
pub use client::{Disks, DisksError, Export, Replacer, Trace};
pub use config::DaemonConfig;
pub use daemon::{DaemonError, run_daemon};
pub use export::DiskExport;
pub use import::{ImportError, import_file, import_layer};
pub use protocol::{Lease, Leased, Starving};

/// A layer's header carries its blob's id. It names no parent, as merging may change that.
fn identity(id: &aenv_types::BlobId) -> aenv_layers::Identity {
    aenv_layers::Identity::new(id.as_str(), None).expect("a blob's id is a UUID")
}
