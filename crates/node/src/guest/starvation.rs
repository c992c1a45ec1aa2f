//! Ending a guest whose writes have waited too long for room on the host's disk.

use std::sync::Arc;
use std::time::Duration;

use aenv_disks::{Disks, Lease, Starving};
use aenv_store::Scratch;
use aenv_types::MIB;
use aenv_volumes::Starved;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::End;
use super::direct_writers::DirectWriters;

/// A capture waits for these writes too, and the calls to a VMM time out after 60 s.
const PATIENCE: Duration = Duration::from_secs(20);
const LOOK_EVERY: Duration = Duration::from_secs(1);
/// How long the space of a guest that was ended may take to come free.
const TO_FREE: Duration = Duration::from_secs(5);
const NO_ROOM: &str = "the host ran out of disk space";

/// Picks one guest at a time: of those whose writes wait, the one that takes the most room.
#[derive(Debug)]
pub(crate) struct Starvation {
    picked: watch::Receiver<Option<Starving>>,
    pub direct: Arc<DirectWriters>,
    _picking: AbortOnDropHandle<()>,
}

impl Starvation {
    pub fn watch(disks: Disks, scratch: Scratch) -> Self {
        let ((pick, picked), direct) =
            (watch::channel(None), Arc::new(DirectWriters::new(scratch)));
        let writers = Arc::clone(&direct);
        let picking = tokio::spawn(async move {
            let picking = async {
                loop {
                    tokio::time::sleep(LOOK_EVERY).await;
                    let mut drives = disks.starving().await.unwrap_or_default();
                    drives.extend(writers.starving());
                    if drives.iter().any(|drive| drive.waited >= PATIENCE) {
                        pick.send_replace(drives.into_iter().max_by_key(|drive| drive.taken));
                        tokio::time::sleep(TO_FREE).await;
                    }
                }
            };
            tokio::join!(picking, writers.hold_at_the_reserve());
        });
        Self { picked, direct, _picking: AbortOnDropHandle::new(picking) }
    }

    /// Resolves if the drive of one of `leases` is picked.
    pub fn of(&self, leases: Vec<Lease>) -> impl Future<Output = End> + use<> {
        let mut picked = self.picked.clone();
        async move {
            let is_own =
                |it: &Option<Starving>| it.as_ref().is_some_and(|it| leases.contains(&it.lease));
            let picked = picked.wait_for(is_own).await.ok().and_then(|it| it.clone());
            let Some(Starving { taken, is_greedy, .. }) = picked else {
                return std::future::pending().await;
            };
            let mib = taken / MIB;
            end(is_greedy, format!("{NO_ROOM}, and this guest had filled {mib} MiB of it"))
        }
    }
}

/// The end of a guest whose writes to its volumes have waited too long.
pub(super) fn of_volumes(starved: Starved) -> End {
    end(starved.is_greedy, format!("{NO_ROOM} while this guest wrote to a volume"))
}

fn end(is_greedy: bool, detail: String) -> End {
    if is_greedy { End::OutOfDisk(detail) } else { End::PlatformFault(detail) }
}
