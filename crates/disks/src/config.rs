//! What the daemon is told when it starts.

use std::path::PathBuf;

use aenv_store::{OpenError, Store};

#[derive(Clone, Debug)]
pub struct DaemonConfig {
    pub store: PathBuf,
    /// Holds the socket and the mount point.
    pub run_dir: PathBuf,
}

impl DaemonConfig {
    /// For a store that is a local directory alone.
    pub fn new(store: PathBuf, run_dir: PathBuf) -> Self {
        Self { store, run_dir }
    }

    pub(crate) fn open_store(&self) -> Result<Store, OpenError> {
        Store::open(&self.store)
    }
}
