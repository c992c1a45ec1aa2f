//! Immutable blobs: in a local directory, in a shared store, or in a registry.
//!
//! A blob starts as a local file. [`Store::upload`] packs it into the shared store and deletes the
//! file, and from then on it is read by chunks through a cache of bounded size. A *link* is a
//! small blob that stands for one in a registry, which is read through the same cache. In a cluster,
//! what the cache lacks of the shared store is asked of another node first.
//!
//! Every call blocks, so none may be made from an async task.
#![forbid(unsafe_code)]

mod blob;
mod cache;
mod chunk;
mod config;
mod envelope;
mod error;
mod flight;
mod local;
mod mode;
mod network;
pub mod packed;
mod page_cache;
mod parallel;
mod peers;
mod remote;
mod reserve;
mod shared;
mod store;

pub use aenv_registry::RemoteBlob;
pub use blob::Blob;
pub use chunk::CHUNK;
pub use config::{
    DEFAULT_CACHE_SIZE, InvalidLocation, Location, MIN_CACHE_SIZE, SharedStore, Variables,
};
pub use error::{Fault, OpenError, StoreError};
pub use local::{Staged, Stamp};
pub use mode::{Mode, with_mode};
pub use parallel::gather;
pub use peers::{CertificateError, Dialer, PeerError};
pub use reserve::{Guarded, NoRoom, Reserve, Scratch, Writer, is_full, is_greedy};
pub use store::{Listed, Store, Trace, Usage};

type Result<T, E = StoreError> = std::result::Result<T, E>;
