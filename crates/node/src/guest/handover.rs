//! A running guest that passes from a server that has ended to the next.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use aenv_disks::{Export, Lease, Leased};
use aenv_services::VolumeAccess;
use aenv_types::agent::Identity;
use aenv_types::agent::Purpose;
use aenv_types::network::Egress;
use aenv_types::sandbox::Sandbox;
use aenv_types::{BlobId, Defaults, Drive, SandboxId, System, Time, causes, now};
use aenv_vmm::{AdoptError, Adopted, JailId};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::{End, Files, Guest, Route, end_of};
use crate::host::Host;

/// What a guest holds that its sandbox's record does not say. It is kept in the VMM's jail.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Note {
    version: u32,
    pub sandbox: SandboxId,
    /// Tells a sandbox's notes apart, as its last VMM may still be dying when the next one starts.
    pub written: Time,
    slot: u32,
    leases: Leases,
    mapped: Vec<BlobId>,
    system: System,
    defaults: Defaults,
    drives: Vec<Drive>,
    prefetch: Option<BlobId>,
    serves_volumes: bool,
}

#[derive(Debug, Serialize, Deserialize)]
struct Leases {
    disk: Lease,
    modules: Lease,
    recorder: Lease,
    drives: Vec<Lease>,
    memory: Option<Lease>,
}

impl Note {
    /// Fields may be added, with defaults. Any other change needs a new number.
    const VERSION: u32 = 1;

    /// The version of a note that only a later aenv can read.
    pub fn too_new(text: &[u8]) -> Option<u64> {
        let version = serde_json::from_slice::<serde_json::Value>(text).ok()?["version"].as_u64();
        version.filter(|version| *version > Self::VERSION.into())
    }

    /// Takes the guest's exports out of `leased`, unless the daemon lacks any of them.
    pub fn claim(&self, leased: &mut HashMap<Lease, Leased>) -> Option<Files<Leased>> {
        let Leases { disk, modules, recorder, drives, memory } = &self.leases;
        let mut all = [disk, modules, recorder].into_iter().chain(drives).chain(memory);
        if !all.all(|lease| leased.contains_key(lease)) {
            return None;
        }
        let mut take = |lease| leased.remove(lease);
        Some(Files {
            disk: take(disk)?,
            modules: take(modules)?,
            recorder: take(recorder)?,
            drives: drives.iter().map(&mut take).collect::<Option<_>>()?,
            memory: memory.as_ref().and_then(take),
            mapped: self.mapped.clone(),
        })
    }
}

/// A sandbox's guest as an earlier server left it. Dropping this ends and releases nothing.
#[derive(Debug)]
pub(crate) struct Survivor {
    pub jail: JailId,
    pub note: Note,
    pub files: Files<Leased>,
    pub egress: Egress,
}

fn fault(error: impl std::error::Error) -> End {
    End::PlatformFault(format!("the next server could not take it over: {}", causes(&error)))
}

impl Guest {
    /// Lets a later server find the guest. It comes before the record that the sandbox is running.
    pub(crate) fn leave_note(&self, sandbox: &SandboxId) -> std::io::Result<()> {
        let (files, lease) = (&self.files, |export: &Export| export.lease().clone());
        let note = Note {
            version: Note::VERSION,
            sandbox: sandbox.clone(),
            written: now(),
            slot: self.link.link().slot(),
            leases: Leases {
                disk: lease(&files.disk),
                modules: lease(&files.modules),
                recorder: lease(&files.recorder),
                drives: files.drives.iter().map(lease).collect(),
                memory: files.memory.as_ref().map(lease),
            },
            mapped: files.mapped.clone(),
            system: self.system.clone(),
            defaults: self.defaults.clone(),
            drives: self.drives.clone(),
            prefetch: self.prefetch.clone(),
            serves_volumes: self.serves_volumes,
        };
        self.process().note(&serde_json::to_vec(&note)?)
    }

    /// Serves the guest again, and lets it run on if it was stopped for a capture. What that
    /// capture recorded or sealed is still in the daemon's stacks, and joins the next one.
    pub(crate) async fn take_over(
        host: &Arc<Host>,
        sandbox: &Sandbox,
        Survivor { jail, note, files, egress }: Survivor,
    ) -> Result<Self, End> {
        let config = &host.config;
        let files = files.adopt(&config.disks);
        let Adopted { mut vm, stopped, platform } = match config.jails.adopt(&jail).await {
            Err(AdoptError::Ended(ending)) => return Err(end_of(ending)),
            adopted => adopted.map_err(fault)?,
        };
        let namespace = vm.process().network_namespace().map_err(fault)?;
        let link = config.network.adopt(note.slot, namespace, &egress).await.map_err(fault)?;
        let mounts = sandbox.settings.mounts.clone();
        let volumes = note.serves_volumes.then(|| VolumeAccess {
            team: Some(sandbox.team.clone()),
            sandbox: sandbox.id.clone(),
            volumes: mounts.iter().map(|mount| mount.volume.clone()).collect(),
            cached_as_of: None,
        });
        let link = config.services.adopt(link, &egress, volumes).await.map_err(fault)?;
        if stopped {
            vm.proceed().await.map_err(fault)?;
        }
        let identity = Identity { sandbox: sandbox.id.clone(), template: sandbox.template.clone() };
        let (end, ended) = watch::channel(None);
        Ok(Self {
            host: Arc::clone(host),
            route: Route::new(link.link().dialer(), vm.agent_port(), ended),
            watched: host.watch.add(
                vm.process().meter().clone(),
                files.leases(),
                link.id(),
                note.written,
            ),
            vm,
            files,
            link,
            serves_volumes: note.serves_volumes,
            end,
            machine: sandbox.machine,
            platform: platform.into(),
            system: note.system,
            identity: Some(identity),
            defaults: note.defaults,
            purpose: Purpose::Sandbox,
            trusts_egress: !egress.headers.is_empty(),
            uses_mirrors: !egress.hides_mirrors,
            mounts,
            drives: note.drives,
            parent: Some(sandbox.snapshot.clone()),
            prefetch: note.prefetch,
            hold: None,
            unrecorded: Vec::new(),
            behind: Duration::ZERO,
            is_frozen: false,
            is_stopped: false,
        }
        .under_the_reserve())
    }
}
