//! The one way in which a guest starts: from a snapshot's memory, or by booting its disk.

use std::sync::Arc;
use std::time::Duration;

use aenv_disks::DisksError;
use aenv_net::Link;
use aenv_types::agent::{Identity, READY_LINE};
use aenv_types::network::{Egress, VOLUME_PORT};
use aenv_types::sandbox::Mount;
use aenv_types::{Defaults, Machine, Manifest, Memory, Platform};
use aenv_vmm::{Spec, Vm};
use aenv_volumes::{Server, VolumeError};
use tokio::sync::watch;

use super::{AgentError, End, Files, Guest, Route};
use crate::CapacityError;
use crate::parts::Parts;

/// An emulated boot takes seconds, and far longer on a busy host.
const BOOT_LIMIT: Duration = Duration::from_secs(300);

type Cause = Box<dyn std::error::Error + Send + Sync>;

#[derive(Debug, thiserror::Error)]
pub enum RestoreError {
    #[error(transparent)]
    Capacity(#[from] CapacityError),
    #[error("its memory was saved by {saved}, which this host's {host} cannot load")]
    Incompatible { saved: Box<Platform>, host: Box<Platform> },
    #[error("cannot make the guest's network")]
    Network(#[source] Cause),
    #[error("cannot attach the guest's disk and memory")]
    Files(#[from] DisksError),
    #[error(transparent)]
    Volumes(#[from] VolumeError),
    #[error(transparent)]
    Storage(#[from] crate::storage::RestoreError),
    #[error("cannot start the VMM")]
    Vmm(#[from] aenv_vmm::StartError),
    #[error("the guest did not boot ({0})")]
    Boot(String),
    #[error(transparent)]
    Agent(#[from] AgentError),
}

#[derive(Debug)]
pub(crate) struct Start<'a> {
    pub snapshot: &'a Manifest,
    pub machine: Machine,
    /// `None` boots the disk.
    pub memory: Option<&'a Memory>,
    pub defaults: Defaults,
    pub identity: Option<Identity>,
    pub egress: &'a Egress,
    pub mounts: &'a [Mount],
    /// The sandbox has run before.
    pub resumes: bool,
}

impl<'a> Start<'a> {
    /// Nobody has given this guest a policy, so it gets no network.
    pub fn anonymous(snapshot: &'a Manifest) -> Self {
        static CLOSED: std::sync::LazyLock<Egress> = std::sync::LazyLock::new(Egress::closed);
        Self {
            snapshot,
            machine: snapshot.machine,
            memory: snapshot.memory.as_ref(),
            defaults: snapshot.defaults.clone(),
            identity: None,
            egress: &CLOSED,
            mounts: &[],
            resumes: false,
        }
    }
}

impl Guest {
    /// Returns once the agent has its identity, the time and fresh entropy.
    pub async fn start(parts: &Arc<Parts>, start: Start<'_>) -> Result<Self, RestoreError> {
        let config = &parts.config;
        let host = config.runtime.platform();
        if let Some(memory) = start.memory.filter(|memory| memory.platform != *host) {
            let (saved, host) = (memory.platform.clone().into(), host.clone().into());
            return Err(RestoreError::Incompatible { saved, host });
        }
        let reservation = config.capacity.reserve(start.machine)?;
        parts.before_restore(start.snapshot).await?;
        let _turn = config.capacity.turn_to_start().await;

        let link = async {
            config
                .network
                .take(start.egress)
                .await
                .map_err(|error| RestoreError::Network(error.into()))
        };
        let devices = async {
            let Some(memory) = start.memory else { return Ok(None) };
            Ok(Some(parts.device_state(&memory.devices).await?))
        };
        let (link, files, devices) = tokio::try_join!(link, attach(parts, &start), devices)?;
        let volumes = serve_volumes(parts, &start, &link)?;
        let spec = Spec {
            machine: start.machine,
            jails: &config.jails,
            uid: Some(link.uid()),
            namespace: link.namespace(),
            disk: files.disk.path(),
            modules: files.modules.path(),
            changes: files.recorder.path(),
        };
        let vm = match files.memory.as_ref().zip(devices) {
            Some((memory, devices)) => {
                config.runtime.restore(&spec, memory.path(), &devices).await?
            }
            None => booted(config.runtime.boot(&spec, &config.boot).await?).await?,
        };

        let is_sandbox = start.identity.is_some();
        let (end, ended) = watch::channel(None);
        let mut guest = Self {
            parts: Arc::clone(parts),
            route: Route::new(link.dialer(), ended),
            vm,
            files,
            link,
            volumes,
            end,
            _reservation: reservation,
            machine: start.machine,
            system: start.memory.map_or(&config.system, |memory| &memory.system).clone(),
            identity: start.identity,
            defaults: start.defaults,
            trusts_egress: !start.egress.headers.is_empty(),
            mounts: start.mounts.to_vec(),
            parent: Some(start.snapshot.id.clone()).filter(|_| is_sandbox),
            prefetch: start.snapshot.prefetch.clone(),
            hold: None,
            unrecorded: Vec::new(),
            behind: Duration::ZERO,
        };
        let mut greeted = guest.greet().await;
        // A sandbox whose owner put a file in a volume's place must still resume.
        if let (true, Err(AgentError::MountPoint(why))) = (start.resumes, &greeted) {
            tracing::warn!("{why}");
            greeted = Ok(());
        }
        if greeted.is_ok() && start.memory.is_none() {
            greeted = guest.launch_services().await;
        }
        if let Err(error) = greeted {
            guest.end(End::PlatformFault(error.to_string()));
            return Err(error.into());
        }
        Ok(guest)
    }

    /// Restores `snapshot` with no identity and no network, runs an empty command, and ends it.
    #[allow(dead_code, reason = "prefetch uses it")]
    pub async fn rehearse(parts: &Arc<Parts>, snapshot: &Manifest) -> Result<(), RestoreError> {
        let guest = Self::start(parts, Start::anonymous(snapshot)).await?;
        let warmed = guest.warm_up().await;
        guest.end(End::Killed);
        Ok(warmed?)
    }

    /// Puts a policy in force, for open connections too.
    pub async fn set_egress(&mut self, egress: &Egress) -> Result<(), RestoreError> {
        if !egress.headers.is_empty() && !self.trusts_egress {
            self.trusts_egress = true;
            self.refresh().await.inspect_err(|_| self.trusts_egress = false)?;
        }
        self.link.set_egress(egress).await.map_err(|error| RestoreError::Network(error.into()))
    }
}

/// Comes before the VMM, as a restored guest calls at once, and backs off if it is refused.
fn serve_volumes(
    parts: &Parts,
    start: &Start<'_>,
    link: &Link,
) -> Result<Option<Server>, VolumeError> {
    let needed = !start.mounts.is_empty() || start.memory.is_some_and(|memory| memory.had_volumes);
    let Some(identity) = start.identity.as_ref().filter(|_| needed) else { return Ok(None) };
    let listener = link.listen(VOLUME_PORT).map_err(VolumeError::Serve)?;
    let ids: Vec<_> = start.mounts.iter().map(|mount| mount.volume.clone()).collect();
    parts.config.volumes.serve(listener, &identity.sandbox, &ids).map(Some)
}

async fn attach(parts: &Parts, start: &Start<'_>) -> Result<Files, RestoreError> {
    let disks = &parts.config.disks;
    let system = start.memory.map_or(&parts.config.system, |memory| &memory.system);
    let pages = start.memory.map_or(&[][..], |memory| &memory.layers);
    let memory_bytes = start.machine.memory_bytes();
    let memory = async {
        match start.memory {
            Some(_) => disks.shared(pages, memory_bytes).await.map(Some),
            None => Ok(None),
        }
    };
    let (disk, modules, recorder, memory) = tokio::join!(
        disks.drive_as(parts.config.disk_export, &start.snapshot.disk, start.machine.disk_bytes()),
        disks.shared(std::slice::from_ref(&system.modules), system.modules_bytes),
        disks.recorder(pages, memory_bytes),
        memory,
    );
    Ok(Files { disk: disk?, modules: modules?, recorder: recorder?, memory: memory? })
}

async fn booted(vm: Box<dyn Vm>) -> Result<Box<dyn Vm>, RestoreError> {
    let console = vm.process().console();
    match tokio::time::timeout(BOOT_LIMIT, console.shows(READY_LINE)).await {
        Ok(true) => Ok(vm),
        Ok(false) => Err(RestoreError::Boot(vm.process().ended().await)),
        Err(_) => {
            let (limit, output) = (BOOT_LIMIT.as_secs(), console.last_lines(5).join(" | "));
            Err(RestoreError::Boot(format!("not up after {limit} s; last output: {output}")))
        }
    }
}
