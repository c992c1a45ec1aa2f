//! Running a build's steps in guests.
//!
//! A [`BuildSession`] takes a [`Disk`] through [`Operation`]s. Each result is a snapshot without
//! memory, remembered under a hash of the disk and the operation, and held by the results that
//! were made from it. So a template keeps every step that led to it, for other builds to share.

mod archive;
mod caches;
pub(crate) mod calls;
mod contexts;
mod download;
mod error;
mod expiring;
mod guests;
mod operation;
mod output;
mod perform;
mod selection;
mod session;

use std::collections::HashMap;
use std::sync::Arc;

use aenv_node::{CapacityError, Host};
use aenv_snapshots::Hold;
use aenv_types::{BuildId, Machine, TemplateId, random_hex};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};
use tokio_util::sync::CancellationToken;

pub use self::archive::{Archive, ArchiveError};
use self::caches::CacheVolumes;
pub use self::contexts::Contexts;
pub use self::download::Download;
pub use self::error::StepError;
use self::expiring::Expiring;
pub use self::operation::{Disk, Files, Mount, Operation, Run};
pub use self::output::Log;
pub use self::selection::Selection;
pub use self::session::BuildSession;
use crate::images::Puller;

/// The builds of one node.
#[derive(Debug)]
pub struct Builds {
    host: Arc<Host>,
    puller: Puller,
    /// A random id that tells this instance of the server from those before it.
    instance: String,
    /// One permit for each build that may have guests at once.
    slots: Arc<Semaphore>,
    under_way: Mutex<HashMap<BuildId, UnderWay>>,
    /// The steps of builds that have ended, for the next try.
    leftovers: Expiring<(TemplateId, BuildId), Arc<Hold>>,
    caches: CacheVolumes,
}

#[derive(Debug)]
struct UnderWay {
    template: TemplateId,
    cancel: CancellationToken,
    news: watch::Receiver<()>,
}

impl Builds {
    pub(crate) fn new(puller: Puller) -> Arc<Self> {
        let (cpus, host) =
            (std::thread::available_parallelism().map_or(1, usize::from), puller.host.clone());
        let builds = Arc::new(Self {
            instance: random_hex::<8>(),
            slots: Arc::new(Semaphore::new(cpus.max(2))),
            under_way: Mutex::default(),
            leftovers: Expiring::default(),
            caches: CacheVolumes { host: host.clone(), in_use: Arc::default() },
            host,
            puller,
        });
        // A node that stops releases what was held before it syncs for the last time.
        let stopped = builds.clone();
        builds.host.tasks.spawn(async move {
            stopped.host.stopping.cancelled().await;
            stopped.leftovers.remove(|_| true);
        });
        builds
    }

    /// The id of this instance of the server. A restart changes it, and ends the builds under way.
    pub fn server_id(&self) -> &str {
        &self.instance
    }

    pub fn check_size(&self, machine: Machine) -> Result<(), CapacityError> {
        self.host.config.capacity.check(machine)
    }

    /// A channel that changes whenever the build has news, and closes when the build has ended.
    pub fn news(&self, build: &BuildId) -> Option<watch::Receiver<()>> {
        let mut news = self.under_way.lock().get(build)?.news.clone();
        news.mark_unchanged();
        Some(news)
    }

    pub fn cancel(&self, build: &BuildId) {
        self.under_way.lock().get(build).inspect(|build| build.cancel.cancel());
    }

    /// Cancels a deleted template's builds, and lets go of what its earlier ones left.
    pub fn forget(&self, template: &TemplateId) {
        let under_way = self.under_way.lock();
        let own = under_way.values().filter(|build| build.template == *template);
        own.for_each(|build| build.cancel.cancel());
        self.leftovers.remove(|(of, _)| of == template);
    }

    /// Lets go of the steps that no template has, and of cache mounts unless a build is using them.
    pub async fn drop_cache(&self) {
        self.leftovers.remove(|_| true);
        self.caches.delete_all().await;
    }
}
