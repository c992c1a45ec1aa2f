//! A running guest and everything that it holds on the host.

mod activity;
mod agent;
mod ahead;
mod capture;
mod files;
mod launch;
mod restore;
mod route;
mod startup;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use aenv_net::Link;
use aenv_types::agent::Identity;
use aenv_types::sandbox::Mount;
use aenv_types::{BlobId, Defaults, Drive, Machine, SnapshotId, System};
use aenv_vmm::{Process, Vm};
use tokio::sync::watch;

pub(crate) use self::activity::Use;
pub use self::agent::AgentError;
pub use self::capture::CaptureError;
use self::files::Files;
pub(crate) use self::launch::{Spare, SpareKind};
pub use self::restore::RestoreError;
pub(crate) use self::restore::Start;
pub use self::route::{RequestBody, Route, RouteError};
use crate::Hold;
use crate::parts::Parts;

/// Why a run of a sandbox ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum End {
    Killed,
    TimedOut,
    Paused,
    /// The guest shut down or crashed.
    Stopped(String),
    PlatformFault(String),
}

impl fmt::Display for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The first two have the words that E2B's SDKs use, which programs look for.
        match self {
            Self::Killed => {
                f.write_str("the sandbox was killed or reached its end of life: it was killed")
            }
            Self::TimedOut => {
                f.write_str("the sandbox was killed or reached its end of life: it timed out")
            }
            Self::Paused => f.write_str("the sandbox was paused"),
            Self::Stopped(how) => write!(f, "the sandbox's guest shut down or crashed ({how})"),
            Self::PlatformFault(fault) => {
                write!(f, "the sandbox was lost to a fault of the platform: {fault}")
            }
        }
    }
}

#[derive(Debug)]
pub(crate) struct Guest {
    parts: Arc<Parts>,
    vm: Box<dyn Vm>,
    files: Files,
    link: Link,
    volumes: Option<aenv_volumes::Server>,
    route: Route,
    end: watch::Sender<Option<End>>,

    machine: Machine,
    system: System,
    identity: Option<Identity>,
    defaults: Defaults,
    trusts_egress: bool,
    mounts: Vec<Mount>,
    /// As it started with them.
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
}

impl Guest {
    pub fn route(&self) -> &Route {
        &self.route
    }

    pub fn process(&self) -> &Process {
        self.vm.process()
    }

    /// Waits for the guest to end by itself.
    pub async fn stopped(&self) -> End {
        let process = self.vm.process();
        let how = process.ended().await;
        if process.ended_cleanly() {
            End::Stopped(how)
        } else {
            End::PlatformFault(format!("its VMM died ({how})"))
        }
    }

    /// Kills the VMM, and gives everything back in the background once it has gone.
    pub fn end(self, why: End) {
        self.vm.process().kill();
        self.end.send_replace(Some(why));
        let Self { parts, vm, files, link, unrecorded, hold, .. } = self;
        parts.ending.send_modify(|count| *count += 1);
        parts.tasks.clone().spawn(async move {
            vm.process().ended().await;
            drop((vm, link));
            files.release().await;
            drop(hold);
            parts.keeper.delete_if_unheld(unrecorded);
            parts.ending.send_modify(|count| *count -= 1);
        });
    }
}
