//! The guests of one build. One stays up for all consecutive steps, and is found again by its disk.

use std::sync::Arc;
use std::time::Duration;

use aenv_node::{CapacityError, End, Guest, RestoreError, Start};
use aenv_types::agent::{Identity, Purpose};
use aenv_types::build::LogKind;
use aenv_types::build::guest::CACHES_DIR;
use aenv_types::sandbox::Mount;
use aenv_types::{Defaults, Machine, Manifest, SandboxId, SnapshotId, Team, TemplateId};
use futures_util::FutureExt;
use tokio::sync::OwnedSemaphorePermit;

use super::caches::Caches;
use super::{Builds, Disk, Log, StepError};

/// A build has the guest that runs the step, and one that the step copies from.
const MOST_GUESTS: usize = 2;
/// Compilers and package managers need more than most templates have.
const LEAST_MEMORY_MIB: u32 = 2048;
pub(super) const RETRY_WHEN_FULL: Duration = Duration::from_secs(1);

pub(super) struct Guests {
    pub builds: Arc<Builds>,
    pub team: Team,
    pub log: Log,
    machine: Machine,
    /// Each guest with the disk that it has now, the oldest first.
    running: Vec<(Disk, Guest)>,
    slot: Option<OwnedSemaphorePermit>,
    pub has_cache_mounts: bool,
    pub needs_vms: bool,
    pub purpose: Purpose,
    /// The volume, and the name under which it is served to this build.
    caches: Option<(Caches, SandboxId)>,
    pub boots: u32,
}

pub(super) fn manifest(disk: &Disk, machine: Machine, defaults: Defaults) -> Manifest {
    Manifest {
        version: Manifest::VERSION,
        id: SnapshotId::random(),
        parent: None,
        machine: Machine { disk_mib: disk.mib, ..machine },
        defaults,
        disk: disk.layers.clone(),
        memory: None,
        drives: Vec::new(),
        prefetch: None,
    }
}

pub(super) fn is_full(error: &RestoreError) -> bool {
    matches!(error, RestoreError::Capacity(CapacityError::Full))
}

impl Guests {
    pub fn new(builds: Arc<Builds>, team: Team, template: Machine, log: Log) -> Self {
        let roomy = Machine { memory_mib: template.memory_mib.max(LEAST_MEMORY_MIB), ..template };
        let machine = if builds.check_size(roomy).is_ok() { roomy } else { template };
        Self {
            builds,
            team,
            log,
            machine,
            running: Vec::new(),
            slot: None,
            has_cache_mounts: false,
            needs_vms: false,
            purpose: Purpose::DockerfileSteps,
            caches: None,
            boots: 0,
        }
    }

    /// A guest whose disk is `disk`. The one at `spared` is the last to be ended to make room.
    pub async fn at(&mut self, disk: &Disk, spared: &Disk) -> Result<&mut Guest, StepError> {
        if let Some(found) = self.running.iter().position(|(at, _)| at == disk) {
            return Ok(&mut self.running[found].1);
        }
        if self.running.len() == MOST_GUESTS {
            let oldest = self.running.iter().position(|(at, _)| at != spared).unwrap_or(0);
            self.running.remove(oldest).1.end(End::Killed);
        }
        let guest = self.boot(disk).await?;
        Ok(&mut self.running.push_mut((disk.clone(), guest)).1)
    }

    /// Cache mounts are volumes, which only a VM can mount.
    pub fn are_vms(&self) -> bool {
        let usual = self.builds.host.config.runtimes.usual.platform();
        self.needs_vms || self.has_cache_mounts || usual.runtime.is_vm()
    }

    pub fn end_at(&mut self, disk: &Disk) {
        self.running
            .extract_if(.., |(at, _)| at == disk)
            .for_each(|(_, guest)| guest.end(End::Killed));
    }

    pub fn moved(&mut self, from: &Disk, to: &Disk) {
        self.running.iter_mut().filter(|(at, _)| at == from).for_each(|(at, _)| *at = to.clone());
    }

    /// Ends every guest, and gives the build's slot to another build.
    pub fn release(&mut self) {
        self.end_all();
        self.slot = None;
    }

    fn end_all(&mut self) {
        self.running.drain(..).for_each(|(_, guest)| guest.end(End::Killed));
    }

    async fn boot(&mut self, disk: &Disk) -> Result<Guest, StepError> {
        if self.slot.is_none() {
            let mut slot = std::pin::pin!(Arc::clone(&self.builds.slots).acquire_owned());
            self.slot = match slot.as_mut().now_or_never() {
                Some(slot) => slot.ok(),
                None => {
                    (self.log)(LogKind::Note, "waiting for other builds to make room".into());
                    slot.await.ok()
                }
            };
        }
        if self.has_cache_mounts && self.caches.is_none() {
            self.caches = Some((self.builds.caches.of(&self.team).await?, SandboxId::random()));
        }
        let mounts = Vec::from_iter(self.caches.iter().map(|(caches, _)| Mount {
            volume: caches.volume.clone(),
            name: "build caches".into(),
            path: CACHES_DIR.into(),
        }));
        let identity = (self.caches.as_ref()).map(|(_, sandbox)| Identity {
            sandbox: sandbox.clone(),
            template: TemplateId::random(),
        });
        // A step that runs a command gives it a policy.
        let image =
            manifest(disk, self.machine, Defaults { vm: self.needs_vms, ..Defaults::default() });
        loop {
            let (identity, usual) = (identity.clone(), Start::anonymous(&image));
            let start = Start { identity, mounts: &mounts, purpose: self.purpose, ..usual };
            match Box::pin(Guest::start(&self.builds.host, start)).await {
                Err(error) if is_full(&error) => {
                    // Builds that each kept a guest could wait for one another for good.
                    self.end_all();
                    tokio::time::sleep(RETRY_WHEN_FULL).await;
                }
                started => {
                    self.boots += 1;
                    return Ok(started?);
                }
            }
        }
    }
}

impl Drop for Guests {
    fn drop(&mut self) {
        self.end_all();
        self.caches
            .as_ref()
            .inspect(|(_, sandbox)| self.builds.host.config.volumes.forget(sandbox));
    }
}
