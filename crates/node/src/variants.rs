//! Giving a disk its memory: one cold boot, a warm-up and a capture.

use std::sync::Arc;

use aenv_catalog::{CatalogError, Level};
use aenv_cluster::WorkLock;
use aenv_snapshots::{Failure, Hold};
use aenv_types::agent::DriveMount;
use aenv_types::network::Egress;
use aenv_types::{
    BlobId, Defaults, Drive, Kind, Machine, Manifest, Refusable, SnapshotId, Team, causes,
};

use crate::guest::{Guest, Start};
use crate::host::{Config, Host};
use crate::placeholders::widest_egress;
use crate::{CapacityError, CaptureError, End, RestoreError};

#[derive(Debug, thiserror::Error)]
pub enum PrepareError {
    #[error(transparent)]
    Capacity(#[from] CapacityError),
    #[error("cannot boot the template")]
    Boot(#[from] RestoreError),
    #[error("cannot capture the template")]
    Capture(#[from] CaptureError),
    #[error("the template was deleted")]
    Gone,
    #[error("the server is stopping")]
    Stopping,
    #[error(transparent)]
    Catalog(#[from] CatalogError),
    #[error(transparent)]
    Storage(#[from] Failure),
}

impl Refusable for PrepareError {
    fn kind(&self) -> Kind {
        match self {
            Self::Capacity(error) => error.kind(),
            Self::Boot(error) => error.kind(),
            Self::Capture(_) => Kind::Fault,
            Self::Gone => Kind::NotFound,
            Self::Stopping => Kind::Stopping,
            Self::Catalog(error) => error.kind(),
            Self::Storage(error) => error.kind(),
        }
    }

    fn hint(&self) -> Option<String> {
        match self {
            Self::Catalog(error) => error.hint(),
            Self::Storage(error) => error.hint(),
            _ => None,
        }
    }
}

type Result<T, E = PrepareError> = std::result::Result<T, E>;

/// Makes the snapshots with memory that sandboxes start from, by booting a disk once.
#[derive(Clone, Debug)]
pub struct Variants {
    pub(crate) host: Arc<Host>,
}

impl Variants {
    /// A snapshot of `template` that this node can restore in the size `machine`: the template
    /// itself, or a variant that is booted once and kept. `team` is the template's.
    pub async fn fitting(
        &self,
        team: &Team,
        template: Manifest,
        machine: Machine,
        has_volumes: bool,
    ) -> Result<Manifest> {
        self.variant_with_slots(team, template, machine, has_volumes, 0).await
    }

    /// A snapshot of `template` that has the disk of each of `drives` too. It lasts as long as the
    /// hold. The boot that it needs is shared by all sandboxes with as many drives.
    pub async fn with_drives(
        &self,
        team: &Team,
        template: Manifest,
        machine: Machine,
        has_volumes: bool,
        drives: Vec<(Manifest, DriveMount)>,
    ) -> Result<(Manifest, Hold)> {
        let (catalog, hold) = (self.host.catalog(), self.host.snapshots.queue.hold());
        for needed in drives.iter().map(|drive| &drive.0).chain([&template]) {
            if !catalog.holds.hold_snapshot(&hold.holder, &needed.id).await? {
                return Err(PrepareError::Gone);
            }
            self.host.snapshots.loader.obtain(needed).await?;
        }
        let empty =
            self.variant_with_slots(team, template, machine, has_volumes, drives.len()).await?;
        let fill = |(from, DriveMount { path, writable }): (Manifest, _)| Drive {
            layers: from.disk,
            path,
            writable,
        };
        let drives = drives.into_iter().map(fill).collect();
        let manifest =
            Manifest { id: SnapshotId::random(), parent: Some(empty.id.clone()), drives, ..empty };
        self.host.snapshots.queue.record(&manifest, &hold).await?;
        Ok((manifest, hold))
    }

    async fn variant_with_slots(
        &self,
        team: &Team,
        template: Manifest,
        machine: Machine,
        has_volumes: bool,
        slots: usize,
    ) -> Result<Manifest> {
        let config = &self.host.config;
        config.capacity.check(machine)?;
        let (platform, system) =
            (self.host.booting(&template.defaults, has_volumes)?.platform(), &config.system);
        let fits =
            |memory: &aenv_types::Memory| memory.platform == *platform && memory.system == *system;
        if slots == 0 && template.machine == machine && template.memory.as_ref().is_some_and(fits) {
            return Ok(template);
        }
        let Machine { cpus, memory_mib, disk_mib } = machine;
        let (modules, agent) = (&system.modules, &system.agent);
        let key = format!("{cpus} {memory_mib} {disk_mib} {slots} {platform} {modules} {agent}");

        // Others may be waiting for it, so it is made even if this caller goes away.
        let (variants, team) = (self.clone(), team.clone());
        let made = self.host.tasks.spawn(async move {
            variants.find_or_make(&team, &template, machine, has_volumes, slots, &key).await
        });
        made.await.unwrap_or(Err(PrepareError::Stopping))
    }

    async fn find_or_make(
        &self,
        team: &Team,
        template: &Manifest,
        machine: Machine,
        has_volumes: bool,
        slots: usize,
        key: &str,
    ) -> Result<Manifest> {
        let catalog = self.host.catalog();
        if let Some(variant) = find_variant(&self.host, template, key).await? {
            return Ok(variant);
        }
        let name = format!("{} {key}", template.id);
        let _only_maker = self.host.lock(&name).await?;
        if let Some(variant) = find_variant(&self.host, template, key).await? {
            return Ok(variant);
        }
        let hold = self.host.snapshots.queue.hold();
        if !catalog.holds.hold_snapshot(&hold.holder, &template.id).await? {
            return Err(PrepareError::Gone);
        }
        self.host.snapshots.loader.obtain(template).await?;
        let image = bare_disk(&template.disk, machine, template.defaults.clone(), slots);
        let variant = self.boot_and_capture(team, image, has_volumes, &hold).await?;
        catalog.results.remember_variant(&template.id, key, &variant.id).await?;
        Ok(variant)
    }

    /// Boots `disk` and captures it as a template, which lasts as long as the hold.
    pub async fn prepare(
        &self,
        team: &Team,
        disk: &[BlobId],
        machine: Machine,
        defaults: Defaults,
        hold: &Hold,
    ) -> Result<Manifest> {
        self.boot_and_capture(team, bare_disk(disk, machine, defaults, 0), false, hold).await
    }

    async fn boot_and_capture(
        &self,
        team: &Team,
        mut image: Manifest,
        has_volumes: bool,
        hold: &Hold,
    ) -> Result<Manifest> {
        // This boot has no volumes yet, and must be that of a guest which can mount them.
        let mut vm = image.defaults.vm;
        image.defaults.vm |= has_volumes;
        // A start command may fetch things, as a build's steps do.
        let egress = match image.defaults.startup {
            Some(_) => widest_egress(self.host.catalog(), team),
            None => Egress::sealed(),
        };
        let mut guest = loop {
            let start = Start { egress: &egress, ..Start::anonymous(&image) };
            let guest = self.host.unless_stopping(Guest::start(&self.host, start)).await??;
            // gVisor has no ACLs, so a task that sets them would get a wrong reward there.
            if self.host.booting(&image.defaults, false)?.platform().runtime.is_vm()
                || !guest.has_program("setfacl").await.map_err(RestoreError::Agent)?
            {
                break guest;
            }
            guest.end(End::Killed);
            (vm, image.defaults.vm) = (true, true);
            self.host.booting(&image.defaults, false).map_err(|_| RestoreError::NoAcls)?;
        };
        let captured = async {
            let ready = self.host.unless_stopping(guest.wait_for_services()).await?;
            ready.map_err(RestoreError::Agent)?;
            guest.forget_mirrors().await.map_err(RestoreError::Agent)?;
            if let Err(error) = guest.warm_up().await {
                tracing::warn!("a template starts cold: {}", causes(&error));
            }
            // Variants boot this disk without this memory. Under gVisor it is the disk that was booted.
            guest.flush().await.map_err(CaptureError::Flush)?;
            let mut manifest = guest.capture(true).await?;
            manifest.defaults.vm = vm;

            let manifest = self.record_prefetch(manifest, hold).await;
            let boot_id = &self.host.snapshots.stores.boot_id;
            self.host.catalog().snapshots.add(&manifest, boot_id, &hold.holder).await?;
            guest.recorded(&manifest);
            Ok(manifest)
        };
        let captured = captured.await;
        guest.end(End::Paused);
        captured
    }

    /// Traces what a start of a new template reads, if its layers may have to be fetched.
    async fn record_prefetch(&self, mut manifest: Manifest, hold: &Hold) -> Manifest {
        if !self.can_be_remote(&manifest).await {
            return manifest;
        }
        let layers: Vec<_> = manifest.clone().stacks_mut().flat_map(std::mem::take).collect();
        // What an older trace names is not what the rehearsal needs.
        let inherited = manifest.prefetch.take();
        manifest.prefetch = match self.trace(&manifest, &layers, hold).await {
            Ok(trace) => Some(trace),
            Err(error) => {
                tracing::warn!("cannot record what a template's start reads: {}", causes(&*error));
                inherited
            }
        };
        manifest
    }

    async fn can_be_remote(&self, manifest: &Manifest) -> bool {
        let Config { storage, disks, .. } = &self.host.config;
        if storage.shared.is_some() {
            return true;
        }
        for layer in &manifest.disk {
            if let Ok(Some(_)) = disks.linked(layer).await {
                return true;
            }
        }
        false
    }

    async fn trace(
        &self,
        manifest: &Manifest,
        layers: &[BlobId],
        hold: &Hold,
    ) -> Result<BlobId, Box<dyn std::error::Error + Send + Sync>> {
        let (config, blob) = (&self.host.config, BlobId::random());
        let trace = config.disks.start_trace(layers).await?;
        let rehearsed =
            self.host.stopping.run_until_cancelled(Guest::rehearse(&self.host, manifest));
        rehearsed.await.ok_or("the server is stopping")??;
        config.catalog.holds.hold_blob(&hold.holder, &blob).await?;
        trace.finish(&blob).await?;
        Ok(blob)
    }
}

/// Describes `disk` with no memory, and with `slots` empty drives.
fn bare_disk(disk: &[BlobId], machine: Machine, defaults: Defaults, slots: usize) -> Manifest {
    Manifest {
        version: Manifest::VERSION,
        id: SnapshotId::random(),
        parent: None,
        machine,
        defaults,
        disk: disk.to_vec(),
        memory: None,
        drives: vec![Drive { layers: Vec::new(), path: String::new(), writable: true }; slots],
        prefetch: None,
    }
}

pub(crate) async fn find_variant(
    host: &Host,
    template: &Manifest,
    key: &str,
) -> Result<Option<Manifest>> {
    let catalog = host.catalog();
    if let Some(id) = catalog.results.variant(&template.id, key).await?
        && let Some(variant) = catalog.snapshots.get(&id).await?
        && variant.level != Level::Torn
        && host.snapshots.loader.obtain_unless_lost(&variant.manifest).await?
    {
        return Ok(Some(variant.manifest));
    }
    Ok(None)
}

impl Host {
    /// Runs `work` until it ends or the server begins to stop.
    pub async fn unless_stopping<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        self.stopping.run_until_cancelled(work).await.ok_or(PrepareError::Stopping)
    }

    /// Waits until nobody in the cluster has the lock for `key`, and takes it.
    pub async fn lock(&self, key: &str) -> Result<WorkLock> {
        Ok(self.unless_stopping(self.locks.lock(key)).await??)
    }
}
