//! Immutable blobs in a versioned directory.
//!
//! Finished blobs are the files `blobs/<id>`. They are written in `staging/` and renamed in, so a
//! blob is either whole or absent. Nothing is flushed until [`Store::sync`].
#![forbid(unsafe_code)]

mod blob;
mod envelope;
mod error;
mod staged;
mod store;

pub use blob::{Blob, Stamp};
pub use error::{OpenError, StoreError};
pub use staged::Staged;
pub use store::Store;
