//! Getting a VMM to run a guest: by booting one, or by loading one that may have been spawned ahead.

use std::sync::Arc;
use std::time::Duration;

use aenv_disks::Export;
use aenv_services::ServedLink;
use aenv_types::agent::READY_LINE;
use aenv_types::network::Egress;
use aenv_types::{BlobId, Machine, Memory, System};
use aenv_vmm::{Binding, Ending, Known, Process, Restore, Runtime, Spec, Vm, Waiting};

use super::{Files, RestoreError, Start};
use crate::host::Host;
use crate::metrics::Phases;

/// An emulated boot takes seconds, and far longer on a busy host.
const BOOT_LIMIT: Duration = Duration::from_secs(300);

/// A VMM in its jail and its namespace, with no guest yet.
#[derive(Debug)]
pub(crate) struct Spare {
    waiting: Box<dyn Waiting>,
    link: ServedLink,
    /// The exports that the VMM has opened.
    pub files: [Export; 2],
}

/// What a spare VMM is spawned for.
#[derive(Clone, Debug)]
pub(crate) struct SpareKind {
    pub runtime: Arc<dyn Runtime>,
    pub machine: Machine,
    pub system: System,
    pub mapped: Vec<BlobId>,
}

impl Spare {
    pub async fn spawn(host: &Host, kind: &SpareKind) -> Result<Self, RestoreError> {
        let (disks, system) = (&host.config.disks, &kind.system);
        let link = take_link(host, &Egress::default()).await?;
        let modules =
            disks.shared(std::slice::from_ref(&system.modules), system.modules_bytes).await?;
        let memory = disks.shared(&kind.mapped, kind.machine.memory_bytes()).await?;
        let known = Known::Shared { modules: modules.path(), memory: memory.path() };
        let waiting = kind.runtime.spawn(&spec(host, kind.machine, &link), known).await?;
        Ok(Self { waiting, link, files: [modules, memory] })
    }

    pub fn process(&self) -> &Process {
        self.waiting.process()
    }
}

impl SpareKind {
    /// Leaves out what the runtime is not bound to, so that more starts share a kind.
    pub fn new(
        host: &Host,
        runtime: &Arc<dyn Runtime>,
        machine: Machine,
        system: &System,
        mapped: &[BlobId],
    ) -> Self {
        let (machine, system, mapped) = match runtime.binding() {
            Binding::Files => (machine, system, mapped),
            Binding::Size => (machine, &host.config.system, &[][..]),
            Binding::Nothing => (Machine::default(), &host.config.system, &[][..]),
        };
        Self {
            runtime: Arc::clone(runtime),
            machine,
            system: system.clone(),
            mapped: mapped.to_vec(),
        }
    }
}

fn spec<'a>(host: &'a Host, machine: Machine, link: &'a ServedLink) -> Spec<'a> {
    let link = link.link();
    Spec { machine, jails: &host.config.jails, uid: Some(link.uid()), namespace: link.namespace() }
}

async fn take_link(host: &Host, egress: &Egress) -> Result<ServedLink, RestoreError> {
    let link = host.config.network.take(egress).await?;
    Ok(host.config.services.serve(link, egress).await?)
}

/// The guest's network with its policy in force, and a VMM in it if one was ready.
pub(super) async fn link_and_spare(
    host: &Host,
    runtime: &Arc<dyn Runtime>,
    start: &Start<'_>,
    files: &Files,
) -> Result<(ServedLink, Option<Box<dyn Waiting>>), RestoreError> {
    let fits = files.drives.is_empty() || runtime.binding() == Binding::Nothing;
    let kind = SpareKind::new(host, runtime, start.machine, start.system(host), &files.mapped);
    let spare =
        (start.pooled && start.memory.is_some() && fits).then(|| host.pools.take_spare(kind));
    let Some(Spare { waiting, link, .. }) = spare.flatten() else {
        return Ok((take_link(host, start.egress).await?, None));
    };
    if *start.egress != Egress::default() {
        link.set_first_egress(start.egress).await?;
    }
    Ok((link, Some(waiting)))
}

/// The files and the network link that a guest needs before its VMM starts.
pub(super) struct Launch<'a> {
    pub host: &'a Host,
    pub runtime: &'a dyn Runtime,
    pub machine: Machine,
    pub link: &'a ServedLink,
    pub files: &'a Files,
    pub phases: &'a mut Phases,
}

impl Launch<'_> {
    /// Returns once the vCPUs run.
    pub async fn restore(
        self,
        spare: Option<Box<dyn Waiting>>,
        saved: &Memory,
        memory: &Export,
        devices: &[u8],
    ) -> Result<Box<dyn Vm>, RestoreError> {
        let Self { host, runtime, machine, link, files, phases } = self;
        let (paths, memory) = (files.paths(), memory.path());
        let mut waiting = match spare {
            Some(waiting) => waiting,
            None => {
                let known = Known::Everything { files: &paths, memory };
                runtime.spawn(&spec(host, machine, link), known).await?
            }
        };
        phases.ended("spawn");
        waiting.map(Restore { machine, files: &paths, memory, devices }).await?;
        phases.ended("load");
        if files.mapped != saved.layers {
            let (pid, regions) = (waiting.process().pid(), waiting.memory_regions()?);
            files.recorder.overlay_process(pid, regions, files.mapped.len()).await?;
            phases.ended("pages");
        }
        let vm = waiting.run().await?;
        phases.ended("load");
        Ok(vm)
    }

    /// Returns once the agent listens.
    pub async fn boot(self) -> Result<Box<dyn Vm>, RestoreError> {
        let Self { host, runtime, machine, link, files, phases } = self;
        let vm =
            runtime.boot(&spec(host, machine, link), &files.paths(), &host.config.boot).await?;
        phases.ended("spawn");
        let console = vm.process().console();
        match tokio::time::timeout(BOOT_LIMIT, console.shows(READY_LINE)).await {
            Ok(true) => phases.ended("boot"),
            Ok(false) => {
                let Ending { cause, detail } = vm.process().ended().await;
                let error =
                    if cause.is_guests() { RestoreError::Halted } else { RestoreError::Boot };
                return Err(error(detail));
            }
            Err(_) => {
                let (limit, output) = (BOOT_LIMIT.as_secs(), console.last_lines(5).join(" | "));
                let detail = format!("not up after {limit} s; last output: {output}");
                return Err(RestoreError::Boot(detail));
            }
        }
        Ok(vm)
    }
}
