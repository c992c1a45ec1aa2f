//! Giving a disk its memory: one cold boot, a warm-up and a capture.

use aenv_catalog::{CatalogError, Level};
use aenv_types::{BlobId, Defaults, Machine, Manifest, SnapshotId, causes};

use crate::guest::{Guest, Start};
use crate::{CapacityError, CaptureError, End, Hold, Node, RestoreError};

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
}

impl Node {
    /// A snapshot of `template` that this node can restore in the size `machine`: the template
    /// itself, or a variant that is booted once and kept.
    pub async fn variant(
        &self,
        template: Manifest,
        machine: Machine,
    ) -> Result<Manifest, PrepareError> {
        let config = &self.parts.config;
        config.capacity.check(machine)?;
        let (platform, system) = (config.runtime.platform(), &config.system);
        let fits =
            |memory: &aenv_types::Memory| memory.platform == *platform && memory.system == *system;
        if template.machine == machine && template.memory.as_ref().is_some_and(fits) {
            return Ok(template);
        }
        let (cpus, memory) = (machine.cpus, machine.memory_mib);
        let key = format!("{cpus} {memory} {platform} {} {}", system.modules, system.agent);
        // Others may be waiting for it, so it is made even if this caller goes away.
        let node = self.clone();
        let made = self
            .parts
            .tasks
            .spawn(async move { node.find_or_make(&template, machine, &key).await });
        made.await.unwrap_or(Err(PrepareError::Stopping))
    }

    async fn find_or_make(
        &self,
        template: &Manifest,
        machine: Machine,
        key: &str,
    ) -> Result<Manifest, PrepareError> {
        let catalog = &self.parts.config.catalog;
        let _only_maker = self.parts.making.lock(&format!("{} {key}", template.id)).await;
        if let Some(id) = catalog.variant(&template.id, key).await?
            && let Some(variant) = catalog.snapshot(&id).await?
            && variant.level != Level::Torn
        {
            return Ok(variant.manifest);
        }
        let hold = self.parts.keeper.hold();
        if !catalog.hold_snapshot(&hold.holder, &template.id).await? {
            return Err(PrepareError::Gone);
        }
        let variant =
            self.prepare(&template.disk, machine, template.defaults.clone(), &hold).await?;
        catalog.remember_variant(&template.id, key, &variant.id).await?;
        Ok(variant)
    }

    pub(crate) async fn prepare(
        &self,
        disk: &[BlobId],
        machine: Machine,
        defaults: Defaults,
        hold: &Hold,
    ) -> Result<Manifest, PrepareError> {
        let image = Manifest {
            version: Manifest::VERSION,
            id: SnapshotId::random(),
            parent: None,
            machine,
            defaults,
            disk: disk.to_vec(),
            memory: None,
            drives: Vec::new(),
            prefetch: None,
        };
        let start = Start::anonymous(&image);
        let starting = self.stopping.run_until_cancelled(Guest::start(&self.parts, start));
        let mut guest = starting.await.ok_or(PrepareError::Stopping)??;
        let captured = async {
            let ready = self.stopping.run_until_cancelled(guest.wait_for_services()).await;
            ready.ok_or(PrepareError::Stopping)?.map_err(RestoreError::Agent)?;
            if let Err(error) = guest.warm_up().await {
                tracing::warn!("a template starts cold: {}", causes(&error));
            }
            // Variants boot this disk without this memory.
            guest.flush().await.map_err(CaptureError::Flush)?;
            let manifest = guest.capture(true).await?;
            let manifest = self.record_prefetch(manifest, hold).await;
            self.parts
                .config
                .catalog
                .add_snapshot(&manifest, &self.parts.boot_id, &hold.holder)
                .await?;
            guest.recorded(&manifest);
            Ok(manifest)
        };
        let captured = captured.await;
        guest.end(End::Paused);
        captured
    }
}
