//! What becomes of a node's snapshots and blobs once they are written.
//!
//! ```text
//! capture ─▶ keeper syncs ─┬─▶ uploads ─▶ stored, and read back through the cache
//!                          └─▶ merges  ─▶ later captures list fewer layers
//! garbage ─▶ keeper deletes here ─▶ removals delete in the shared store
//! ```
//!
//! Each arrow is a queue, so that a slow shared store holds up nothing that is local. In a
//! cluster each node runs them for what it wrote, and asks the others for what they did (`reach`).

mod archive;
mod collect;
mod depot;
mod fleet;
mod keeper;
mod levels;
mod loading;
mod merges;
mod modules;
mod quotas;
mod reach;

mod recover;
mod removals;
mod reports;
mod room;
mod strays;
mod turns;
mod uploads;

use std::path::PathBuf;
use std::sync::Arc;

pub use aenv_store::NoRoom;
use aenv_store::Reserve;
use futures_util::FutureExt;

pub use self::archive::{Archive, ImportError};
pub use self::depot::Failure;
pub use self::fleet::Fleet;
pub use self::keeper::Hold;
pub(crate) use self::keeper::Keeper;
pub use self::levels::WaitError;
pub use self::loading::RestoreError;
pub(crate) use self::modules::agree_on_modules;
pub(crate) use self::recover::recover;
pub use self::turns::Turn;
use crate::Node;

#[derive(Clone, Debug, Default)]
pub struct Config {
    /// The directory of the local store.
    pub dir: PathBuf,
    /// The shared store that the disk daemon has, as users name it.
    pub shared: Option<String>,
    /// What is kept free in `dir`.
    pub reserve: Reserve,
    /// Starts fetch nothing ahead.
    pub no_prefetch: bool,
    /// For templates of images that have no setting of their own.
    pub expire_unused_seconds: Option<u32>,
    /// Absent on a single machine.
    pub fleet: Option<Arc<Fleet>>,
    /// It is a node of a cluster that has no directory for volumes.
    pub lacks_volumes: bool,
}

impl Node {
    /// Runs once, when the server begins to serve. What a stop cuts short is found again then.
    pub(crate) fn attend_to_store(&self) {
        let depot = &self.parts.keeper.depot;
        let mut chores = vec![
            Arc::clone(depot).merge_forever().boxed(),
            self.clone().expire_forever().boxed(),
            self.clone().measure_teams_forever().boxed(),
        ];
        if depot.config.shared.is_some() {
            chores.push(Arc::clone(depot).upload_forever().boxed());
            chores.push(Arc::clone(depot).remove_forever().boxed());
        }
        if depot.is_clustered() {
            chores.push(Arc::clone(depot).look_for_strays_forever().boxed());
        }
        for chore in chores {
            tokio::spawn(self.stopping.clone().run_until_cancelled_owned(chore));
        }
    }
}
