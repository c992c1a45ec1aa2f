//! One snapshot as one file.
//!
//! Its sections are the manifest, each of [`stacks`] that is not empty as one compressed layer, and
//! the device state if there is any.

mod format;

use std::io::{self, Cursor};
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::Arc;

use aenv_types::agent::{MOST_DRIVES, drive_bytes};
use aenv_types::{BlobId, Kind, MIB, Machine, Manifest, Refusable, SnapshotId, causes, random_hex};
use tokio::fs::File;
use tokio::io::{AsyncRead, DuplexStream};

use self::format::{Reader, Writer};
use crate::error::Failure;
use crate::queue::{Hold, SyncQueue};
use crate::stores::Stores;

const MOST_MANIFEST_BYTES: u64 = 4 * MIB;
const MOST_DEVICE_BYTES: u64 = 64 * MIB;

#[derive(Debug, thiserror::Error)]
pub enum ImportError {
    #[error("the file is not one that `aenv snapshot export` wrote")]
    NotASnapshot,
    #[error("the file has format {0}, which this aenv does not know")]
    Version(u32),
    #[error("the file is damaged: {0}")]
    Damaged(String),
    #[error("cannot read the file")]
    Read(#[source] io::Error),
    /// This host cannot run a guest of the snapshot's size.
    #[error(transparent)]
    Unfit(Box<dyn std::error::Error + Send + Sync>),
    #[error(transparent)]
    Failed(Failure),
}

impl Refusable for ImportError {
    fn kind(&self) -> Kind {
        if let Self::Failed(error) = self { error.kind() } else { Kind::Invalid }
    }

    fn hint(&self) -> Option<String> {
        if let Self::Failed(error) = self { error.hint() } else { None }
    }
}

impl ImportError {
    fn damaged(why: impl ToString) -> Self {
        Self::Damaged(why.to_string())
    }

    fn failed(failure: impl Into<Failure>) -> Self {
        Self::Failed(failure.into())
    }
}

impl From<aenv_disks::ImportError> for ImportError {
    fn from(error: aenv_disks::ImportError) -> Self {
        use aenv_disks::ImportError::{Format, Read, Store, Write};
        match error {
            Read { source, .. } => Self::damaged(causes(&source)),
            Format { source, .. } => Self::damaged(causes(&source)),
            Write(error) => Self::failed(error),
            Store(error) => Self::failed(error),
        }
    }
}

/// An exported snapshot, as the stream of one file.
#[derive(Debug)]
pub struct Archive {
    pub length: u64,
    /// The stream ends early if the server fails.
    pub content: DuplexStream,
}

/// Each list of layers that a restore reads, with the size of the file that it makes.
fn stacks(manifest: &mut Manifest) -> Vec<(&mut [BlobId], u64)> {
    let machine = manifest.machine;
    let mut stacks = vec![(&mut manifest.disk[..], machine.disk_bytes())];
    let drives = manifest.drives.iter_mut().enumerate();
    stacks.extend(drives.map(|(at, drive)| (&mut drive.layers[..], drive_bytes(at))));
    if let Some(memory) = &mut manifest.memory {
        stacks.push((&mut memory.layers, memory.platform.runtime.memory_file_bytes(machine)));
        let system = &mut memory.system;
        stacks.push((std::slice::from_mut(&mut system.modules), system.modules_bytes));
    }
    stacks.retain(|(layers, _)| !layers.is_empty());
    stacks
}

type Section = (u64, Box<dyn AsyncRead + Send + Unpin>);

fn section(bytes: Vec<u8>) -> Section {
    (bytes.len() as u64, Box::new(Cursor::new(bytes)))
}

/// Exports and imports snapshots.
#[derive(Debug)]
pub struct Archives {
    pub(crate) stores: Arc<Stores>,
    pub(crate) queue: SyncQueue,
    /// The directory in which an export is put together.
    pub(crate) scratch: PathBuf,
}

impl Archives {
    /// Packs a snapshot into one file. Any fault in its blobs is reported before this returns.
    pub async fn export(self: &Arc<Self>, manifest: Manifest) -> Result<Archive, Failure> {
        // A task of its own, so that no file that the daemon is writing is left behind.
        let archives = Arc::clone(self);
        let sections = tokio::spawn(async move { archives.pack(manifest).await });
        let sections = sections.await.map_err(io::Error::from)??;
        let length = format::file_length(sections.iter().map(|(length, _)| *length));
        let (content, out) = tokio::io::duplex(1 << 20);
        tokio::spawn(async move {
            let mut writer = Writer::start(out).await?;
            for (length, content) in sections {
                writer.section(length, content).await?;
            }
            io::Result::Ok(())
        });
        Ok(Archive { length, content })
    }

    async fn pack(&self, mut manifest: Manifest) -> Result<Vec<Section>, Failure> {
        let Stores { catalog, disks, .. } = &*self.stores;
        let (hold, loader) = (self.queue.hold(), &self.queue.loader);
        if !catalog.holds.hold_snapshot(&hold.holder, &manifest.id).await? {
            return Err(Failure::Gone);
        }
        loader.obtain(&manifest).await?;
        let mut sections = vec![section(serde_json::to_vec(&manifest).map_err(io::Error::from)?)];
        for (layers, size) in stacks(&mut manifest) {
            self.stores.check_room()?;
            let path = self.scratch.join(format!("export-{}", random_hex::<8>()));
            let written =
                disks.export_overlaybd(layers, true, size, &BlobId::random(), &path).await;
            let file = File::open(&path).await;
            let _ = tokio::fs::remove_file(&path).await;
            sections.push((written?.size, Box::new(file?)));
        }
        if let Some(memory) = &manifest.memory {
            sections.push(section(loader.device_state(&memory.devices).await?.to_vec()));
        }
        Ok(sections)
    }

    /// Records the snapshot in `file`, which lasts as long as the hold. No id in the file is
    /// believed, so it can neither replace a blob of this server's nor come to read one.
    pub async fn import<E: std::error::Error + Send + Sync + 'static>(
        &self,
        file: impl AsyncRead + Unpin,
        check_size: impl FnOnce(Machine) -> Result<(), E>,
    ) -> Result<(Manifest, Hold), ImportError> {
        let hold = self.queue.hold();
        let mut reader = Reader::start(file).await?;
        let manifest = reader.small_section(MOST_MANIFEST_BYTES).await?;
        let manifest: Manifest = serde_json::from_slice(&manifest).map_err(ImportError::damaged)?;
        if manifest.version != Manifest::VERSION {
            return Err(ImportError::Version(manifest.version));
        }
        check_size(manifest.machine).map_err(|error| ImportError::Unfit(error.into()))?;
        if manifest.drives.len() > MOST_DRIVES {
            return Err(ImportError::damaged("it has more drives than a guest can"));
        }
        let mut manifest =
            Manifest { id: SnapshotId::random(), parent: None, prefetch: None, ..manifest };
        manifest.stacks_mut().for_each(|stack| stack.truncate(1));

        for (layers, size) in stacks(&mut manifest) {
            layers[0] = self.import_layer(&mut reader, size, &hold).await?;
        }
        if let Some(memory) = &mut manifest.memory {
            let state = reader.small_section(MOST_DEVICE_BYTES).await?;
            memory.shared.clear();
            memory.devices = self.new_blob(&hold).await?;
            self.stores.store.put(&memory.devices, &state).map_err(ImportError::failed)?;
        }
        reader.finish().await?;
        self.queue.record(&manifest, &hold).await.map_err(ImportError::failed)?;
        Ok((manifest, hold))
    }

    /// Holds a new blob id before the blob exists, so that it goes however the import ends.
    async fn new_blob(&self, hold: &Hold) -> Result<BlobId, ImportError> {
        let (blob, holds) = (BlobId::random(), &self.stores.catalog.holds);
        holds.hold_blob(&hold.holder, &blob).await.map_err(ImportError::failed)?;
        Ok(blob)
    }

    async fn import_layer(
        &self,
        reader: &mut Reader<impl AsyncRead + Unpin>,
        size: u64,
        hold: &Hold,
    ) -> Result<BlobId, ImportError> {
        let Stores { store, disks, .. } = &*self.stores;
        let staged = store.stage().map_err(ImportError::failed)?;
        let mut out = File::from(staged.file().try_clone().map_err(ImportError::failed)?);
        reader.section(&mut out, |_| self.stores.check_room().map_err(ImportError::failed)).await?;
        let blob = self.new_blob(hold).await?;
        let (store, id, queue) = (store.clone(), blob.clone(), self.queue.clone());
        let reserve = self.stores.config.reserve;
        let rewrite = tokio::task::spawn_blocking(move || {
            let path = format!("/proc/self/fd/{}", staged.file().as_raw_fd());
            let rewritten = aenv_disks::import_layer(&store, reserve, &id, path.as_ref());
            // The caller may have gone meanwhile, and its hold with it.
            queue.delete_if_unheld(vec![id]);
            rewritten
        });
        rewrite.await.map_err(|error| ImportError::failed(io::Error::from(error)))??;
        let imported = disks.stack_size(std::slice::from_ref(&blob)).await;
        if imported.map_err(ImportError::failed)? > size.saturating_add(MIB) {
            return Err(ImportError::damaged("a layer is larger than its disk"));
        }
        Ok(blob)
    }
}
