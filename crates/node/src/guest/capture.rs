//! The one way in which a guest becomes a snapshot.
//!
//! Nothing here needs undoing when a step fails. What was recorded or sealed stays in the daemon's
//! stacks, which always give their whole list of layers, so it joins the next capture.

use std::time::{Duration, Instant};

use aenv_disks::{DisksError, Export};
use aenv_image::FilesystemError;
use aenv_types::{BlobId, Kind, Manifest, Memory, Platform, Refusable, SnapshotId, causes, now};
use aenv_vmm::{CallError, Pages, SaveError, Saved};

use super::{AgentError, End, Guest};
use crate::metrics::Phases;

/// A guest's clock stands still while it is captured, and is set again once it is this far behind.
const MOST_DRIFT: Duration = Duration::from_millis(250);

#[derive(Debug, thiserror::Error)]
pub enum CaptureError {
    #[error("cannot have the guest write out its disk")]
    Flush(#[source] AgentError),
    #[error("{0}")]
    Ended(End),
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
    #[error(transparent)]
    Changes(#[from] FilesystemError),
    #[error("cannot record the snapshot")]
    Record(#[from] aenv_catalog::CatalogError),
}

impl Refusable for CaptureError {
    fn kind(&self) -> Kind {
        match self {
            Self::Flush(error) => error.kind(),
            Self::Ended(end) => end.kind(),
            Self::Record(error) if error.is_unreachable() => Kind::Down,
            _ => Kind::Fault,
        }
    }
}

type Result<T, E = CaptureError> = std::result::Result<T, E>;

impl Guest {
    /// Saves the disk, and the memory of the same instant if asked. Whether it succeeds or not,
    /// the guest may be left stopped: call [`Self::proceed`] or [`Self::end`].
    pub async fn capture(&mut self, with_memory: bool) -> Result<Manifest> {
        self.capture_timed(with_memory, &mut Phases::begin()).await
    }

    pub(crate) async fn capture_timed(
        &mut self,
        with_memory: bool,
        phases: &mut Phases,
    ) -> Result<Manifest> {
        // Stopping a guest waits for its writes, which may be waiting for room.
        let starved = self.starved();
        let end = tokio::select! {
            biased;
            end = starved => end,
            captured = self.save(with_memory, phases) => return captured,
        };
        self.vm.process().kill();
        self.files.abandon().await;
        Err(CaptureError::Ended(end))
    }

    async fn save(&mut self, with_memory: bool, phases: &mut Phases) -> Result<Manifest> {
        let mut rewritten = Vec::new();
        // With memory, what the guest has not yet written to its disks is captured there.
        if !with_memory {
            match self.platform.runtime.is_vm() {
                true => self.flush().await.map_err(CaptureError::Flush)?,
                false => rewritten = Box::pin(self.write_changes()).await?,
            }
            phases.ended("flush");
        }
        self.is_stopped = true;
        self.vm.stop().await.map_err(CaptureError::Stop)?;
        phases.ended("stop");
        let memory = if with_memory { Some(self.save_memory(phases).await?) } else { None };
        // Seal last. Saving drains the VMM's I/O, which would otherwise be in memory but not on disk.
        let (mut disk, mut drives) = (Vec::new(), self.drives.clone());
        let stacks =
            [&mut disk].into_iter().chain(drives.iter_mut().map(|drive| &mut drive.layers));
        for (at, (layers, export)) in stacks.zip(self.files.written()).enumerate() {
            let export = rewritten.get(at).and_then(Option::as_ref).unwrap_or(export);
            *layers = seal(export, &mut self.unrecorded).await.map_err(CaptureError::Disk)?;
        }
        phases.ended("disk");
        let manifest = Manifest {
            version: Manifest::VERSION,
            id: SnapshotId::random(),
            parent: self.parent.clone(),
            machine: self.machine,
            defaults: self.defaults.clone(),
            disk,
            memory,
            drives,
            prefetch: self.prefetch.clone(),
        };
        Ok(self.host.snapshots.queue.shorten(manifest, &mut self.hold).await)
    }

    async fn save_memory(&mut self, phases: &mut Phases) -> Result<Memory> {
        let volumes_as_of = self.serves_volumes.then(now);
        // Each changed page is private to the VMM, so this covers all that are not swapped out.
        let loan = self.host.config.capacity.lend(self.process().meter().private_bytes());
        let Saved { devices: state, pages } = self.vm.save(loan.is_some()).await?;
        phases.ended("devices");
        let devices = BlobId::random();
        self.unrecorded.push(devices.clone());
        let (store, blob) = (self.host.config.store.clone(), devices.clone());
        let stored = tokio::task::spawn_blocking(move || store.put(&blob, &state));

        let (recorder, mapped) = (&self.files.recorder, &self.files.mapped);
        let layers = async {
            record(recorder, &pages, mapped.len()).await?;
            seal(recorder, &mut self.unrecorded).await.map_err(CaptureError::Memory)
        };
        let (layers, stored) = tokio::join!(layers, async { Ok(stored.await??) });
        // Freeing a large copy takes a while, which nobody should wait for.
        tokio::task::spawn_blocking(move || drop((pages, loan)));
        stored.map_err(CaptureError::Devices)?;
        phases.ended("pages");
        Ok(Memory {
            layers: layers?,
            shared: mapped.clone(),
            devices,
            platform: Platform::clone(&self.platform),
            system: self.system.clone(),
            had_volumes: self.serves_volumes,
            volumes_as_of,
        })
    }

    /// Notes that the catalog now has `manifest`, and has it synced.
    pub fn recorded(&mut self, manifest: &Manifest) {
        self.unrecorded.retain(|blob| !manifest.blobs().any(|held| held == blob));
        self.parent = Some(manifest.id.clone());
        self.host.snapshots.queue.sync(manifest.id.clone());
    }

    /// Lets the guest run on after a capture that began at `since`.
    pub async fn proceed(&mut self, since: Instant) -> Result<(), CallError> {
        self.vm.proceed().await?;
        self.is_stopped = false;
        if std::mem::take(&mut self.is_frozen) {
            // Any Init lets its processes go on.
            self.set_clock().await;
        } else if self.platform.runtime.is_vm() {
            self.behind += since.elapsed();
        }
        Ok(())
    }

    /// Whether captures have held its clock back for so long that it should be set again.
    pub fn is_behind(&self) -> bool {
        self.behind > MOST_DRIFT
    }

    pub async fn set_clock(&mut self) {
        self.behind = Duration::ZERO;
        if let Err(error) = self.refresh().await {
            tracing::warn!("cannot set a guest's clock: {}", causes(&error));
        }
    }
}

/// Has the daemon take in whichever changed pages the VMM has not written to `recorder` itself.
async fn record(recorder: &Export, pages: &Pages, mapped: usize) -> Result<()> {
    let (pid, address, ranges) = match pages {
        Pages::Written => return Ok(()),
        Pages::InProcess { pid, address, ranges } => (*pid, *address, ranges),
        Pages::Dumped(dump) => (std::process::id(), dump.address, &dump.ranges),
    };
    // A page that was written into the VMM at its restore may count as changed though the guest has
    // only read it. So pages are compared with all layers above the mapped ones.
    recorder.record_process(pid, address, ranges, mapped).await.map_err(CaptureError::Memory)?;
    if let Pages::Dumped(dump) = pages {
        dump.stored().map_err(SaveError::Pages)?;
    }
    Ok(())
}

async fn seal(export: &Export, unrecorded: &mut Vec<BlobId>) -> Result<Vec<BlobId>, DisksError> {
    let layers = export.seal().await?;
    unrecorded.extend(layers.last().cloned());
    Ok(layers)
}
