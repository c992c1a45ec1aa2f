//! What the daemon is told when it starts.

use std::path::PathBuf;

use aenv_store::{DEFAULT_CACHE_SIZE, Reserve, SharedStore};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DaemonConfig {
    /// Holds the local blobs and the cache.
    pub store: PathBuf,
    /// Holds the socket and the mount point.
    pub run_dir: PathBuf,
    pub shared: Option<SharedStore>,
    /// The most bytes of disk that the cache takes.
    pub cache_size: u64,
    #[serde(default)]
    pub reserve: Reserve,
    /// The operator's Docker configuration, for layers that load on demand.
    #[serde(default)]
    pub registry_logins: Option<PathBuf>,
}

impl DaemonConfig {
    /// Configures a daemon whose store is only a local directory, with no shared store.
    pub fn new(store: PathBuf, run_dir: PathBuf) -> Self {
        Self {
            store,
            run_dir,
            shared: None,
            cache_size: DEFAULT_CACHE_SIZE,
            reserve: Reserve::default(),
            registry_logins: None,
        }
    }
}
