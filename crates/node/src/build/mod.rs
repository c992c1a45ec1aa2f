//! Running a build's steps in guests.
//!
//! A [`Workshop`] takes a [`Disk`] through [`Operation`]s. Each result is a snapshot without
//! memory, remembered under a hash of the disk and the operation, and held by the results that
//! were made from it. So a template keeps every step that led to it, for other builds to share.

mod archive;
mod caches;
pub(crate) mod calls;
mod contexts;
mod error;
mod guests;
mod kept;
mod operation;
mod output;
mod perform;
mod selection;
mod workshop;

use std::collections::HashMap;
use std::sync::Arc;

use aenv_catalog::CatalogError;
use aenv_types::{BuildId, Machine, TemplateId, random_hex};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{RwLock, Semaphore, watch};
use tokio_util::sync::CancellationToken;

pub use self::archive::{Archive, ArchiveError};
pub use self::error::StepError;
pub(crate) use self::kept::KEPT_FOR;
use self::kept::Kept;
pub use self::operation::{Disk, Files, Mount, Operation, Run};
pub use self::selection::Selection;
pub use self::workshop::{Log, Workshop};
use crate::storage::Turn;
use crate::{CapacityError, Hold, Node};

/// What a node's builds share.
#[derive(Debug)]
pub(crate) struct Builds {
    /// Tells this run of the server from those before it.
    server: String,
    /// One for each build that may have guests at once.
    slots: Arc<Semaphore>,
    under_way: Mutex<HashMap<BuildId, UnderWay>>,
    /// By their keys, or in a cluster by their blobs.
    uploads: Kept<String, Arc<Archive>>,
    /// The steps of builds that have ended, for the next try.
    leftovers: Kept<(TemplateId, BuildId), Arc<Hold>>,
    /// Read by each build that has the volume of cache mounts.
    caches: Arc<RwLock<()>>,
}

#[derive(Debug)]
struct UnderWay {
    template: TemplateId,
    cancel: CancellationToken,
    news: watch::Receiver<()>,
}

impl Default for Builds {
    fn default() -> Self {
        let cpus = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            server: random_hex::<8>(),
            slots: Arc::new(Semaphore::new(cpus.max(2))),
            under_way: Mutex::default(),
            uploads: Kept::default(),
            leftovers: Kept::default(),
            caches: Arc::default(),
        }
    }
}

impl Builds {
    /// Lets go of the steps that no template has.
    pub fn release_leftovers(&self) {
        self.leftovers.remove(|_| true);
    }

    fn under_way(&self) -> MutexGuard<'_, HashMap<BuildId, UnderWay>> {
        self.under_way.lock()
    }
}

impl Node {
    /// Differs after each restart, which ends the builds under way.
    pub fn builder_id(&self) -> &str {
        &self.parts.builds.server
    }

    pub fn check_build_size(&self, machine: Machine) -> Result<(), CapacityError> {
        self.parts.config.capacity.check(machine)
    }

    /// `None` if this node or another has it.
    pub async fn turn_if_free(&self, key: &str) -> Result<Option<Turn>, CatalogError> {
        self.parts.turn_if_free(key).await
    }

    /// Changes whenever a build under way has news, and closes when it has ended.
    pub fn build_news(&self, build: &BuildId) -> Option<watch::Receiver<()>> {
        let mut news = self.parts.builds.under_way().get(build)?.news.clone();
        news.mark_unchanged();
        Some(news)
    }

    pub fn cancel_build(&self, build: &BuildId) {
        self.parts.builds.under_way().get(build).inspect(|build| build.cancel.cancel());
    }

    /// Cancels a deleted template's builds, and lets go of what its earlier ones left.
    pub fn forget_builds(&self, template: &TemplateId) {
        let under_way = self.parts.builds.under_way();
        let own = under_way.values().filter(|build| build.template == *template);
        own.for_each(|build| build.cancel.cancel());
        self.parts.builds.leftovers.remove(|(of, _)| of == template);
    }

    /// Lets go of the steps that no template has, and of cache mounts unless a build is using them.
    pub async fn drop_build_cache(&self) {
        self.parts.builds.release_leftovers();
        self.delete_caches().await;
    }
}
