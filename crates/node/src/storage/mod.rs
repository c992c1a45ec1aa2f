//! What becomes of a node's snapshots and blobs once they are written.

mod keeper;
mod recover;

use std::error::Error;

use aenv_types::{BlobId, Manifest};

pub use self::keeper::Hold;
pub(crate) use self::keeper::Keeper;
pub(crate) use self::recover::recover;
use crate::Node;
use crate::parts::Parts;

pub(crate) type Cause = Box<dyn Error + Send + Sync>;

#[derive(Clone, Debug, Default)]
pub struct Config {}

#[derive(Debug, thiserror::Error)]
pub enum RestoreError {
    #[error("cannot read the saved device state")]
    Devices(#[source] Cause),
}

impl RestoreError {
    /// The host has no room for new work now.
    pub fn is_full(&self) -> bool {
        false
    }

    /// The store or a registry does not answer, and may later.
    pub fn is_unavailable(&self) -> bool {
        false
    }
}

impl Parts {
    /// Runs before every start, and before the snapshot's files are opened.
    pub(crate) async fn before_restore(&self, _: &Manifest) -> Result<(), RestoreError> {
        Ok(())
    }

    pub(crate) async fn device_state(&self, blob: &BlobId) -> Result<Vec<u8>, RestoreError> {
        let (store, blob) = (self.config.store.clone(), blob.clone());
        let read = async { Ok(tokio::task::spawn_blocking(move || store.get(&blob)).await??) };
        read.await.map_err(RestoreError::Devices)
    }

    /// Runs on every capture before it is recorded. `run` is dropped when the guest has ended.
    pub(crate) async fn shorten(&self, manifest: Manifest, _run: &mut Option<Hold>) -> Manifest {
        manifest
    }
}

impl Node {
    /// Runs once, when the server begins to serve.
    pub(crate) fn attend_to_store(&self) {}

    /// Runs on a template's snapshot before it is recorded.
    pub(crate) async fn record_prefetch(&self, manifest: Manifest, _: &Hold) -> Manifest {
        manifest
    }
}
