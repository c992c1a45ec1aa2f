//! The one way in which a guest becomes a snapshot.
//!
//! Nothing here needs undoing when a step fails. What was recorded or sealed stays in the daemon's
//! stacks, which always give their whole list of layers, so it joins the next capture.

use std::time::{Duration, Instant};

use aenv_disks::{DisksError, Export};
use aenv_types::{BlobId, Manifest, Memory, SnapshotId, causes};
use aenv_vmm::{CallError, Pages, SaveError};

use super::{AgentError, Guest};

/// A guest's clock stands still while it is captured, and is set again once it is this far behind.
const MOST_DRIFT: Duration = Duration::from_millis(250);

#[derive(Debug, thiserror::Error)]
pub enum CaptureError {
    #[error("cannot have the guest write out its disk")]
    Flush(#[source] AgentError),
    #[error("cannot stop the vCPUs")]
    Stop(#[source] CallError),
    #[error("cannot save the machine")]
    Save(#[from] SaveError),
    #[error("cannot store the changed memory")]
    Memory(#[source] DisksError),
    #[error("cannot store the device state")]
    Devices(#[source] Box<dyn std::error::Error + Send + Sync>),
    #[error("cannot seal the disk")]
    Disk(#[source] DisksError),
    #[error("cannot record the snapshot")]
    Record(#[from] aenv_catalog::CatalogError),
}

impl Guest {
    /// Saves the disk, and the memory of the same instant if asked. Whether it succeeds or not,
    /// the guest may be left stopped: call [`Self::proceed`] or [`Self::end`].
    pub async fn capture(&mut self, with_memory: bool) -> Result<Manifest, CaptureError> {
        if !with_memory {
            // With memory, what the guest has not yet written is captured in its page cache.
            self.flush().await.map_err(CaptureError::Flush)?;
        }
        self.vm.stop().await.map_err(CaptureError::Stop)?;
        let memory = if with_memory { Some(self.save_memory().await?) } else { None };
        // Seal last. Saving drains the VMM's I/O, which would otherwise be in memory but not on disk.
        let disk =
            seal(&self.files.disk, &mut self.unrecorded).await.map_err(CaptureError::Disk)?;
        let manifest = Manifest {
            version: Manifest::VERSION,
            id: SnapshotId::random(),
            parent: self.parent.clone(),
            machine: self.machine,
            defaults: self.defaults.clone(),
            disk,
            memory,
            drives: Vec::new(),
            prefetch: self.prefetch.clone(),
        };
        Ok(self.parts.shorten(manifest, &mut self.hold).await)
    }

    async fn save_memory(&mut self) -> Result<Memory, CaptureError> {
        let saved = self.vm.save().await?;
        let devices = BlobId::random();
        self.unrecorded.push(devices.clone());
        let (store, blob) = (self.parts.config.store.clone(), devices.clone());
        let stored = tokio::task::spawn_blocking(move || store.put(&blob, &saved.devices));

        let recorder = &self.files.recorder;
        let layers = async {
            if let Pages::InProcess { pid, address, ranges } = &saved.pages {
                recorder.record_process(*pid, *address, ranges).await?;
            }
            seal(recorder, &mut self.unrecorded).await
        };
        let (layers, stored) = tokio::join!(layers, async { Ok(stored.await??) });
        stored.map_err(CaptureError::Devices)?;
        Ok(Memory {
            layers: layers.map_err(CaptureError::Memory)?,
            devices,
            platform: self.parts.config.runtime.platform().clone(),
            system: self.system.clone(),
            had_volumes: self.volumes.is_some(),
        })
    }

    /// Notes that the catalog now has `manifest`, and has it synced.
    pub fn recorded(&mut self, manifest: &Manifest) {
        self.unrecorded.retain(|blob| !manifest.blobs().any(|held| held == blob));
        self.parent = Some(manifest.id.clone());
        self.parts.keeper.sync(manifest.id.clone());
    }

    /// Lets the guest run on after a capture that began at `since`.
    pub async fn proceed(&mut self, since: Instant) -> Result<(), CallError> {
        self.vm.proceed().await?;
        self.behind += since.elapsed();
        if self.behind > MOST_DRIFT {
            self.behind = Duration::ZERO;
            if let Err(error) = self.refresh().await {
                tracing::warn!("cannot set a guest's clock: {}", causes(&error));
            }
        }
        Ok(())
    }
}

async fn seal(export: &Export, unrecorded: &mut Vec<BlobId>) -> Result<Vec<BlobId>, DisksError> {
    let layers = export.seal().await?;
    unrecorded.extend(layers.last().cloned());
    Ok(layers)
}
