//! The one way in which a guest starts: from a snapshot's memory, or by booting its disk.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use aenv_disks::DisksError;
use aenv_services::{ServedLink, ServicesError, VolumeAccess};
use aenv_snapshots::LoadError;
use aenv_types::agent::Identity;
use aenv_types::agent::Purpose;
use aenv_types::network::Egress;
use aenv_types::sandbox::Mount;
use aenv_types::{
    Defaults, Kind, Machine, Manifest, Memory, Platform, Refusable, System, Team, causes, now,
};
use aenv_vmm::Runtime;
use tokio::sync::{SemaphorePermit, watch};

use super::agent::START_LIMIT;
use super::launch::{self, Launch};
use super::{AgentError, End, Files, Guest, Route};
use crate::CapacityError;
use crate::host::Host;
use crate::metrics::Phases;

/// A guest can delay its first answer, so it keeps other starts waiting for only this long.
const PERMIT_HELD_FOR: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
pub enum RestoreError {
    #[error(transparent)]
    Capacity(#[from] CapacityError),
    #[error("its memory was saved by {saved}, which this host's {host} cannot load")]
    Incompatible { saved: Box<Platform>, host: Box<Platform> },
    #[error("it needs a virtual machine, and this host has neither Firecracker nor QEMU")]
    NoVm,
    #[error(
        "its image has `setfacl`, and ACLs need a virtual machine: install QEMU, or delete that program"
    )]
    NoAcls,
    #[error("its memory was saved under gVisor, where a sandbox cannot mount volumes")]
    NoVolumes,
    #[error("cannot make the guest's network")]
    Network(#[from] aenv_net::TakeError),
    #[error("cannot serve the guest's network and volumes")]
    Services(#[from] ServicesError),
    #[error("cannot attach the guest's disk and memory")]
    Files(#[from] DisksError),
    #[error(transparent)]
    Storage(#[from] LoadError),
    #[error("cannot start the VMM")]
    Vmm(#[from] aenv_vmm::StartError),
    #[error("the guest did not boot ({0})")]
    Boot(String),
    /// Its own kernel or init ended the boot.
    #[error("the guest did not boot ({0})")]
    Halted(String),
    /// The guest halted while booting a disk that a sandbox has written to.
    #[error("the guest did not boot ({0})")]
    Unbootable(String),
    /// The agent failed before any user's program had run in the guest.
    #[error(transparent)]
    Agent(#[from] AgentError),
    /// The agent failed in a guest where a user's programs have run.
    #[error(transparent)]
    Used(AgentError),
}

impl Refusable for RestoreError {
    fn kind(&self) -> Kind {
        match self {
            Self::Capacity(error) => error.kind(),
            Self::Incompatible { .. } | Self::NoVm | Self::NoAcls => Kind::Conflict,
            Self::NoVolumes => Kind::Invalid,
            Self::Files(error) => error.kind(),
            Self::Storage(error) => error.kind(),
            Self::Agent(error @ (AgentError::MountPoint(_) | AgentError::Startup(_))) => {
                error.kind()
            }
            Self::Used(error) => error.kind(),
            Self::Unbootable(_) => Kind::Unusable,
            Self::Network(_)
            | Self::Services(_)
            | Self::Vmm(_)
            | Self::Boot(_)
            | Self::Halted(_)
            | Self::Agent(_) => Kind::Fault,
        }
    }
}

impl RestoreError {
    /// Shifts the blame to a sandbox's programs, which may have broken its agent or its disk.
    pub(crate) fn of_used_guest(self) -> Self {
        match self {
            Self::Agent(error) => Self::Used(error),
            Self::Halted(detail) => Self::Unbootable(detail),
            other => other,
        }
    }
}

/// How to start one guest.
#[derive(Debug)]
pub struct Start<'a> {
    pub snapshot: &'a Manifest,
    pub machine: Machine,
    /// `None` boots the disk.
    pub memory: Option<&'a Memory>,
    pub defaults: Defaults,
    pub identity: Option<Identity>,
    /// Absent for the node's own work.
    pub team: Option<&'a Team>,
    pub egress: &'a Egress,
    pub mounts: &'a [Mount],
    /// The sandbox has run before.
    pub resumes: bool,
    /// It may take a VMM that was spawned ahead.
    pub pooled: bool,
    pub purpose: Purpose,
}

impl<'a> Start<'a> {
    /// Describes a start with no identity, no team and no network.
    pub fn anonymous(snapshot: &'a Manifest) -> Self {
        static SEALED: std::sync::LazyLock<Egress> = std::sync::LazyLock::new(Egress::sealed);
        Self {
            snapshot,
            machine: snapshot.machine,
            memory: snapshot.memory.as_ref(),
            defaults: snapshot.defaults.clone(),
            identity: None,
            team: None,
            egress: &SEALED,
            mounts: &[],
            resumes: false,
            pooled: false,
            purpose: Purpose::Sandbox,
        }
    }

    pub(super) fn system(&self, host: &'a Host) -> &'a System {
        self.memory.map_or(&host.config.system, |memory| &memory.system)
    }
}

impl Host {
    /// The runtime that can load `memory`.
    pub(crate) fn loading(&self, memory: &Memory) -> Result<&Arc<dyn Runtime>, RestoreError> {
        let runtimes = &self.config.runtimes;
        runtimes.loading(&memory.platform).ok_or_else(|| {
            let own = runtimes.booting(memory.platform.runtime.is_vm()).unwrap_or(&runtimes.usual);
            let (saved, host) = (memory.platform.clone().into(), own.platform().clone().into());
            RestoreError::Incompatible { saved, host }
        })
    }

    pub(crate) fn check_platform(&self, memory: Option<&Memory>) -> Result<(), RestoreError> {
        memory.map_or(Ok(()), |memory| self.loading(memory).map(drop))
    }

    /// The runtime that boots a disk. Volumes need the NFS client of a real kernel.
    pub(crate) fn booting(
        &self,
        defaults: &Defaults,
        has_volumes: bool,
    ) -> Result<&Arc<dyn Runtime>, RestoreError> {
        self.config.runtimes.booting(defaults.needs_vm() || has_volumes).ok_or(RestoreError::NoVm)
    }

    pub(crate) fn runtime_for(&self, start: &Start<'_>) -> Result<&Arc<dyn Runtime>, RestoreError> {
        let has_volumes = !start.mounts.is_empty();
        match start.memory {
            None => self.booting(&start.defaults, has_volumes),
            Some(memory) if has_volumes && !memory.platform.runtime.is_vm() => {
                Err(RestoreError::NoVolumes)
            }
            Some(memory) => self.loading(memory),
        }
    }
}

impl Guest {
    /// Starts a guest, and returns once its agent has its identity, the time and fresh entropy.
    pub async fn start(host: &Arc<Host>, start: Start<'_>) -> Result<Self, RestoreError> {
        Self::start_timed(host, start, &mut Phases::begin()).await
    }

    pub(crate) async fn start_timed(
        host: &Arc<Host>,
        start: Start<'_>,
        phases: &mut Phases,
    ) -> Result<Self, RestoreError> {
        let capacity = &host.config.capacity;
        host.runtime_for(&start)?;
        capacity.check(start.machine)?;
        let room = match start.resumes {
            true => capacity.reserve_for_resume().await,
            false => capacity.reserve_for_new(start.team, host.config.tuning.admission_wait).await,
        };
        let _room = room.inspect_err(|_| host.metrics.count("refused"))?;
        host.snapshots.loader.before_restore(start.snapshot).await?;
        let permit = capacity.start_permit(start.team).await;
        phases.ended("admit");
        Self::start_admitted(host, start, Some(permit), phases).await
    }

    pub(super) async fn start_admitted(
        host: &Arc<Host>,
        start: Start<'_>,
        permit: Option<SemaphorePermit<'_>>,
        phases: &mut Phases,
    ) -> Result<Self, RestoreError> {
        let (began, runtime) = (now(), host.runtime_for(&start)?);
        let files = async { Ok::<_, RestoreError>(Files::attach(host, &**runtime, &start).await?) };
        let devices = async {
            let Some(memory) = start.memory else { return Ok(Vec::new()) };
            let state = host.snapshots.loader.device_state(&memory.devices).await;
            Ok(state.map_err(LoadError::Devices)?.to_vec())
        };
        let (files, devices) = tokio::try_join!(files, devices)?;
        phases.ended("files");
        let (link, spare) = launch::link_and_spare(host, runtime, &start, &files).await?;
        let serves_volumes = serve_volumes(&start, &link).await?;
        phases.ended("network");
        let launch = Launch {
            host,
            runtime: &**runtime,
            machine: start.machine,
            link: &link,
            files: &files,
            phases,
        };
        let vm = async {
            match start.memory.zip(files.memory.as_ref()) {
                Some((saved, memory)) => launch.restore(spare, saved, memory, &devices).await,
                None => launch.boot().await,
            }
        };
        let vm = tokio::select! {
            biased;
            // The next daemon may give the name of a block device to another guest's disk.
            end = files.lost() => return Err(AgentError::Ended(end).into()),
            vm = vm => vm?,
        };

        let is_sandbox = start.identity.is_some();
        let (end, ended) = watch::channel(None);
        let guest = Self {
            host: Arc::clone(host),
            route: Route::new(link.link().dialer(), vm.agent_port(), ended),
            watched: host.watch.add(vm.process().meter().clone(), files.leases(), link.id(), began),
            vm,
            files,
            link,
            serves_volumes,
            end,
            machine: start.machine,
            platform: runtime.platform().clone().into(),
            system: start.system(host).clone(),
            identity: start.identity,
            defaults: start.defaults,
            purpose: start.purpose,
            trusts_egress: !start.egress.headers.is_empty(),
            uses_mirrors: !start.egress.hides_mirrors,
            mounts: start.mounts.to_vec(),
            drives: start.snapshot.drives.clone(),
            parent: Some(start.snapshot.id.clone()).filter(|_| is_sandbox),
            prefetch: start.snapshot.prefetch.clone(),
            hold: None,
            unrecorded: Vec::new(),
            behind: Duration::ZERO,
            is_frozen: false,
            is_stopped: false,
        }
        .under_the_reserve();
        let greeted = async {
            match guest.init(true, START_LIMIT).await {
                // A sandbox whose owner put a file in a volume's place must still resume.
                Err(AgentError::MountPoint(why)) if start.resumes => tracing::warn!("{why}"),
                greeted => greeted?,
            }
            guest.trust_cache().await?;
            if start.memory.is_none() {
                guest.launch_services().await?;
            }
            Ok::<_, RestoreError>(())
        };
        let release_permit = async move {
            tokio::time::sleep(PERMIT_HELD_FOR).await;
            drop(permit);
            std::future::pending::<Infallible>().await
        };
        let greeted = tokio::select! {
            greeted = greeted => greeted,
            never = release_permit => match never {},
        };
        if let Err(error) = greeted {
            guest.end(End::PlatformFault(error.to_string()));
            return Err(error);
        }
        phases.ended("agent");
        Ok(guest)
    }

    /// Follows the agent's first answer, by which it has dropped what it had cached of volumes.
    pub(super) async fn trust_cache(&self) -> Result<(), ServicesError> {
        if self.serves_volumes { self.link.trust_cache().await } else { Ok(()) }
    }

    /// Restores `snapshot` with no identity and no network, runs an empty command, and ends it.
    pub(crate) async fn rehearse(
        host: &Arc<Host>,
        snapshot: &Manifest,
    ) -> Result<(), RestoreError> {
        let guest = Self::start(host, Start::anonymous(snapshot)).await?;
        let warmed = guest.warm_up().await;
        guest.end(End::Killed);
        Ok(warmed?)
    }

    /// Puts a policy in force, for open connections too. The guest has no say in that: it is told
    /// afterwards which authority to trust and whether to use the mirrors.
    pub async fn set_egress(&mut self, egress: &Egress) -> Result<(), RestoreError> {
        self.link.set_egress(egress).await?;
        let trusts_egress = self.trusts_egress || !egress.headers.is_empty();
        if let Err(error) = self.tell_agent(trusts_egress, !egress.hides_mirrors).await {
            tracing::warn!("cannot tell a guest of its new network policy: {}", causes(&error));
        }
        Ok(())
    }

    /// Takes the mirrors' settings off the disk, which may become an image that is used anywhere.
    pub async fn forget_mirrors(&mut self) -> Result<(), AgentError> {
        self.tell_agent(self.trusts_egress, false).await
    }

    async fn tell_agent(
        &mut self,
        trusts_egress: bool,
        uses_mirrors: bool,
    ) -> Result<(), AgentError> {
        let config = &self.host.config;
        let has_mirrors = !config.mirrors.is_empty() || config.mirror_roots.is_some();
        let is_news = trusts_egress != self.trusts_egress
            || (has_mirrors && uses_mirrors != self.uses_mirrors);
        (self.trusts_egress, self.uses_mirrors) = (trusts_egress, uses_mirrors);
        if is_news { self.refresh().await } else { Ok(()) }
    }
}

/// Comes before the VMM, as a restored guest calls at once, and backs off if it is refused.
/// Returns false if the guest needs no server of volumes.
pub(super) async fn serve_volumes(
    start: &Start<'_>,
    link: &ServedLink,
) -> Result<bool, ServicesError> {
    let needed = !start.mounts.is_empty() || start.memory.is_some_and(|memory| memory.had_volumes);
    let Some(identity) = start.identity.as_ref().filter(|_| needed) else { return Ok(false) };
    let access = VolumeAccess {
        team: start.team.cloned(),
        sandbox: identity.sandbox.clone(),
        volumes: start.mounts.iter().map(|mount| mount.volume.clone()).collect(),
        cached_as_of: start.memory.and_then(|memory| memory.volumes_as_of),
    };
    link.serve_volumes(access).await.map(|()| true)
}
