//! A running guest and everything that it holds on the host.

mod activity;
mod agent;
mod ahead;
mod capture;
mod changes;
mod direct_writers;
mod files;
mod handover;
mod launch;
mod restore;
mod route;
mod startup;
mod starvation;

use std::sync::Arc;
use std::time::Duration;

use aenv_services::ServedLink;
use aenv_snapshots::Hold;
use aenv_types::agent::Identity;
use aenv_types::agent::Purpose;
use aenv_types::history::{History, MOST_CONSOLE_LINES};
use aenv_types::sandbox::Mount;
use aenv_types::{BlobId, Defaults, Drive, Machine, Platform, SnapshotId, System};
use aenv_vmm::{Cause, Ending, Process, Vm};
use tokio::sync::watch;

use self::files::Files;
use crate::host::Host;
use crate::watch::Watched;
pub use aenv_types::end::End;

pub(crate) use self::activity::Use;
pub use self::agent::AgentError;
pub use self::capture::CaptureError;
pub(crate) use self::handover::{Note, Survivor};
pub(crate) use self::launch::{Spare, SpareKind};
pub use self::restore::{RestoreError, Start};
pub use self::route::{RequestBody, Route, RouteError};
pub(crate) use self::starvation::Starvation;

/// A VMM that takes longer may be stuck in a write that waits for room.
const USUAL_TIME_TO_DIE: Duration = Duration::from_millis(200);

/// A guest that is running. It must be given to [`Self::end`] when it is no longer needed.
#[derive(Debug)]
pub struct Guest {
    host: Arc<Host>,
    vm: Box<dyn Vm>,
    pub(crate) files: Files,
    link: ServedLink,
    serves_volumes: bool,
    pub(crate) watched: Arc<Watched>,
    route: Route,
    end: watch::Sender<Option<End>>,

    machine: Machine,
    /// The platform of its VMM, which an earlier server may have started.
    pub(crate) platform: Arc<Platform>,
    system: System,
    identity: Option<Identity>,
    defaults: Defaults,
    purpose: Purpose,
    trusts_egress: bool,
    /// Its package managers are pointed at the mirrors, if there are any.
    uses_mirrors: bool,
    mounts: Vec<Mount>,
    /// The extra drives, with the layers that they had at the start.
    drives: Vec<Drive>,
    /// What the next capture is a child of.
    parent: Option<SnapshotId>,
    prefetch: Option<BlobId>,
    /// Keeps the layers that it reads and that its captures no longer list.
    hold: Option<Hold>,
    /// Blobs that it has written and that no recorded snapshot is known to hold.
    unrecorded: Vec<BlobId>,
    /// How long its clock has stood still for captures since it was last set.
    behind: Duration,
    /// Its agent has stopped its processes, in order to send what they have changed.
    is_frozen: bool,
    /// A capture has stopped its vCPUs.
    pub(crate) is_stopped: bool,
}

impl Guest {
    pub fn route(&self) -> &Route {
        &self.route
    }

    pub fn process(&self) -> &Process {
        self.vm.process()
    }

    /// The user that a command runs as unless it names one.
    pub fn default_user(&self) -> &str {
        self.defaults.user.as_deref().unwrap_or("root")
    }

    /// The guest's last console lines and its refused connections.
    pub(crate) async fn observed(&self) -> History {
        History {
            console: self.process().console().last_lines(MOST_CONSOLE_LINES).into(),
            refused: self.link.refused().await,
            ..History::default()
        }
    }

    /// Waits for the guest to end by itself.
    pub async fn stopped(&self) -> End {
        // A guest that has lost its disk and its memory may well crash, and is not to blame.
        tokio::select! {
            biased;
            end = self.files.lost() => end,
            end = self.starved() => end,
            starved = self.link.starved() => starvation::of_volumes(starved),
            ending = self.vm.process().ended() => end_of(ending),
        }
    }

    /// Completes a guest that has just been put together.
    fn under_the_reserve(self) -> Self {
        self.host.starvation.direct.add(self.process(), &self.watched, self.files.recorder.lease());
        self
    }

    /// Resolves if it is to be ended because the host's disk has no room for its writes.
    fn starved(&self) -> impl Future<Output = End> + use<> {
        self.host.starvation.of(self.files.leases())
    }

    /// Kills the VMM, and gives everything back in the background once it has gone.
    pub fn end(self, why: End) {
        self.watched.belongs_to(None);
        self.vm.process().kill();
        self.end.send_replace(Some(why));
        let Self { host, vm, files, link, unrecorded, hold, .. } = self;
        host.ending.send_modify(|count| *count += 1);
        host.tasks.clone().spawn(async move {
            if tokio::time::timeout(USUAL_TIME_TO_DIE, vm.process().ended()).await.is_err() {
                files.abandon().await;
                vm.process().ended().await;
            }
            drop((vm, link));
            files.release().await;
            drop(hold);
            host.snapshots.queue.delete_if_unheld(unrecorded);
            host.ending.send_modify(|count| *count -= 1);
        });
    }
}

fn end_of(Ending { cause, detail }: Ending) -> End {
    match cause {
        Cause::OutOfMemory => End::OutOfMemory(detail),
        Cause::Crashed => End::Crashed(detail),
        Cause::ShutDown | Cause::Rebooted => End::ShutDown(detail),
        Cause::VmmOverLimit | Cause::VmmDied => {
            End::PlatformFault(format!("its VMM died ({detail})"))
        }
    }
}
