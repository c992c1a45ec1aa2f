//! What becomes of a node's snapshots and blobs once they are written.
//!
//! ```text
//! capture ─▶ queue syncs ──┬─▶ uploads ─▶ stored, and read back through the cache
//!                          └─▶ merges  ─▶ later captures list fewer layers
//! garbage ─▶ queue deletes here ─▶ deleter deletes in the shared store
//! ```
//!
//! Each arrow is a queue, so that a slow shared store holds up nothing that is local. In a
//! cluster each node runs them for what it wrote, and asks the others for what they did.

#![forbid(unsafe_code)]

mod archive;
mod collect;
mod deletion;
mod error;
mod levels;
mod loading;
mod merges;
mod peers;
mod queue;
mod reports;
mod stores;
mod uploads;

use std::path::PathBuf;
use std::sync::Arc;

use aenv_store::CertificateError;
pub use aenv_store::NoRoom;
use futures_util::FutureExt;
use tokio_util::sync::CancellationToken;

pub use self::archive::{Archive, Archives, ImportError};
pub use self::collect::{CONTEXTS_KEPT_FOR, Collector};
use self::deletion::Deleter;
pub use self::error::Failure;
pub use self::levels::{Levels, WaitError};
pub use self::loading::{LoadError, Loader};
use self::merges::Merger;
use self::peers::Peers;
pub use self::queue::{Hold, SyncQueue};
pub use self::reports::Reports;
pub use self::stores::{Config, Stores};
pub use self::uploads::{Uploader, Urgency};

/// All the work on one node's snapshots.
#[derive(Debug)]
pub struct Snapshots {
    pub stores: Arc<Stores>,
    pub queue: SyncQueue,
    pub levels: Arc<Levels>,
    pub loader: Arc<Loader>,
    pub uploader: Arc<Uploader>,
    pub collector: Arc<Collector>,
    pub reports: Reports,
    pub archives: Arc<Archives>,
}

impl Snapshots {
    /// `scratch` is a directory for temporary files. The work ends when `stopping` is cancelled.
    pub fn new(
        stores: Stores,
        scratch: PathBuf,
        stopping: CancellationToken,
    ) -> Result<Self, CertificateError> {
        let stores = Arc::new(stores);
        let peers = Arc::new(Peers::new(stores.clone())?);
        let deleter = Arc::new(Deleter::new(stores.clone()));
        let uploader = Arc::new(Uploader::new(stores.clone(), deleter.clone()));
        let merger = Arc::new(Merger::new(stores.clone(), deleter.clone()));
        let levels = Arc::new(Levels {
            stores: stores.clone(),
            peers: peers.clone(),
            deleter: deleter.clone(),
            uploader: uploader.clone(),
            merger: merger.clone(),
            stopping,
        });
        let loader = Arc::new(Loader::new(levels.clone()));
        let queue = SyncQueue::start(loader.clone());
        let collector = Arc::new(Collector {
            stores: stores.clone(),
            peers: peers.clone(),
            deleter,
            uploader: uploader.clone(),
            merger,
            queue: queue.clone(),
        });
        let reports = Reports { stores: stores.clone(), peers, uploader: uploader.clone() };
        let archives = Arc::new(Archives { stores: stores.clone(), queue: queue.clone(), scratch });
        Ok(Self { stores, queue, levels, loader, uploader, collector, reports, archives })
    }

    /// Starts the background work. What a stop cuts short is found again at the next start.
    pub fn attend(&self) {
        let Levels { merger, deleter, stopping, .. } = &*self.levels;
        let mut loops = vec![
            merger.clone().merge_forever().boxed(),
            self.collector.clone().expire_forever().boxed(),
        ];
        if self.stores.config.shared.is_some() {
            loops.push(self.uploader.clone().upload_forever().boxed());
            loops.push(deleter.clone().remove_forever().boxed());
        }
        if self.stores.is_clustered() {
            loops.push(self.collector.clone().look_for_strays_forever().boxed());
        }
        for work in loops {
            tokio::spawn(stopping.clone().run_until_cancelled_owned(work));
        }
    }
}
