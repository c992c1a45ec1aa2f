//! The files that the disk daemon serves to one guest.

use aenv_disks::{Disks, DisksError, Export, Lease, Leased};
use aenv_types::agent::drive_bytes;
use aenv_types::{BlobId, MIB, Memory, causes};
use aenv_vmm::Runtime;
use futures_util::FutureExt;
use futures_util::future::{select_all, try_join_all};

use super::{End, Start};
use crate::host::Host;

/// Up to this much of a snapshot's own memory is written over the file that its siblings map.
/// More would take longer than loading it on demand.
const MOST_WRITTEN_ON_RESUME: u64 = 32 * MIB;
/// The limit is lower for a start, as each of the many sandboxes of a snapshot would have a copy.
const MOST_WRITTEN_ON_START: u64 = 6 * MIB;

#[derive(Debug)]
pub(crate) struct Files<E = Export> {
    pub disk: E,
    pub modules: E,
    pub drives: Vec<E>,
    /// Receives the changed pages.
    pub recorder: E,
    /// Absent after a cold boot.
    pub memory: Option<E>,
    /// The layers of `memory`. The snapshot's others must be written into the VMM.
    pub mapped: Vec<BlobId>,
}

impl Files {
    pub async fn attach(
        host: &Host,
        runtime: &dyn Runtime,
        start: &Start<'_>,
    ) -> Result<Self, DisksError> {
        let (disks, export) = (&host.config.disks, host.config.disk_export);
        let system = start.system(host);
        let kind = runtime.platform().runtime;
        let bytes = kind.memory_file_bytes(start.machine);
        let disk = |layers, size| async move {
            if kind.is_vm() {
                disks.drive_as(export, layers, size).await
            } else {
                disks.tree(layers, size).await
            }
        };
        let memory = async {
            let Some(memory) = start.memory else {
                return Ok((disks.recorder(&[], bytes).await?, None, Vec::new()));
            };
            let recorder = disks.recorder(&memory.layers, bytes).await?;
            let mapped = to_map(runtime, start, memory, &recorder).await;
            Ok((recorder, Some(disks.shared(mapped, bytes).await?), mapped.to_vec()))
        };
        let drives = start.snapshot.drives.iter().enumerate();
        let drives = drives.map(|(at, drive)| disk(&drive.layers, drive_bytes(at)));
        let (disk, modules, drives, (recorder, memory, mapped)) = tokio::try_join!(
            disk(&start.snapshot.disk, start.machine.disk_bytes()),
            disks.shared(std::slice::from_ref(&system.modules), system.modules_bytes),
            try_join_all(drives),
            memory,
        )?;
        Ok(Self { disk, modules, drives, recorder, memory, mapped })
    }

    pub fn paths(&self) -> aenv_vmm::Files<'_> {
        aenv_vmm::Files {
            disk: self.disk.path(),
            modules: self.modules.path(),
            drives: self.drives.iter().map(Export::path).collect(),
            changes: self.recorder.path(),
        }
    }

    pub fn leases(&self) -> Vec<Lease> {
        self.all().map(Export::lease).cloned().collect()
    }

    /// The disks that the guest can write to.
    pub fn written(&self) -> impl Iterator<Item = &Export> {
        [&self.disk].into_iter().chain(&self.drives)
    }

    /// Fails the writes that wait for room. The VMM must have been killed, so that no guest sees that.
    pub async fn abandon(&self) {
        // A daemon that does not answer has died, and its writes have failed already.
        let _ = try_join_all(self.written().map(Export::abandon)).await;
    }

    /// Has the host's cache of what the guest has written dropped, in the background.
    pub async fn page_out(&self) -> Result<(), DisksError> {
        let written = self.written().chain([&self.recorder]);
        try_join_all(written.map(Export::page_out)).await.map(drop)
    }

    pub async fn release(self) {
        let all = [self.disk, self.modules, self.recorder].into_iter();
        for export in all.chain(self.drives).chain(self.memory) {
            if let Err(error) = export.release().await {
                tracing::warn!("cannot release a guest's file: {}", causes(&error));
            }
        }
    }

    /// Resolves when the disk daemon has died. A start can straddle two of them.
    pub fn lost(&self) -> impl Future<Output = End> + use<> {
        select_all(self.all().map(|export| Box::pin(export.lost())))
            .map(|_| End::PlatformFault("the disk daemon died".into()))
    }
}

impl<E> Files<E> {
    pub fn all(&self) -> impl Iterator<Item = &E> {
        let fixed = [&self.disk, &self.modules, &self.recorder];
        fixed.into_iter().chain(&self.drives).chain(&self.memory)
    }
}

impl Files<Leased> {
    pub fn adopt(self, disks: &Disks) -> Files {
        let adopt = |leased| disks.adopt(leased);
        Files {
            disk: adopt(self.disk),
            modules: adopt(self.modules),
            drives: self.drives.into_iter().map(adopt).collect(),
            recorder: adopt(self.recorder),
            memory: self.memory.map(adopt),
            mapped: self.mapped,
        }
    }
}

/// Picks the layers of memory to map. The template's own are best: their page cache is shared.
async fn to_map<'a>(
    runtime: &dyn Runtime,
    start: &Start<'_>,
    Memory { layers, shared, .. }: &'a Memory,
    recorder: &Export,
) -> &'a [BlobId] {
    let most = if start.resumes { MOST_WRITTEN_ON_RESUME } else { MOST_WRITTEN_ON_START };
    let possible = runtime.takes_pages() && !shared.is_empty() && layers.starts_with(shared);
    // A daemon that cannot answer cannot write the pages either, and mapping them all always works.
    let is_small = async || recorder.bytes_above(shared.len()).await.is_ok_and(|own| own <= most);
    if possible && is_small().await { shared } else { layers }
}
