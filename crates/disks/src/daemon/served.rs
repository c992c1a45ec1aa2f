//! The disk behind one export, with its layers and its record of waits and failures.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::Duration;

use aenv_ext4::{Damaged, Filesystem};
use aenv_layers::{Disk, SealError};
use aenv_store::{Staged, Store, StoreError, Writer};
use aenv_types::disturbance::{Disturbance, Kind as Disturbed, Log};
use aenv_types::{BlobId, Time, causes};
use parking_lot::Mutex;
use rustix::fs::{Advice, fadvise};

use super::chains::{BlobKey, Chain, Chains};
use super::room::Room;
use super::waits::Waits;
use crate::protocol::Kind;
use crate::source::BlobSource;

/// Loading on demand makes reads wait as a matter of course. One that waits this long is held up.
const SLOW_FETCH: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub(super) struct Served {
    pub(super) kind: Kind,
    pub(super) size: u64,
    /// The disk of a shared file is never written.
    pub(super) disk: Disk<Staged>,
    /// The filesystem of a tree, if its disk has one.
    pub(super) filesystem: Option<Filesystem>,
    /// A shared file's pages are cached as its own, so its layers' need not be. But each resume
    /// and fork has a file of its own over its ancestors' layers, and would find them cold. So only
    /// a file of one layer, which is a template's, lets go of it.
    pub(super) keeps_layers_cached: bool,
    /// The writes that wait for room.
    pub(super) waits: Waits,
    /// The transfers that wait for bytes from a shared store or a registry.
    fetches: Waits,
    log: Mutex<Log>,
    room: Arc<Room>,
    /// How many layers it started with.
    inherited: usize,
    /// The disk's sealed layers. Held for the whole of a seal.
    chain: Mutex<Chain>,
}

impl Served {
    pub(super) fn new(
        kind: Kind,
        chain: Chain,
        size: u64,
        store: Store,
        room: Arc<Room>,
    ) -> io::Result<Self> {
        let stage = move || store.stage().map_err(staging_error);
        let disk = Disk::new(chain.stack.clone(), size, stage)?;
        Ok(Self {
            kind,
            size,
            disk,
            filesystem: if kind == Kind::Tree { filesystem_of(&chain, size)? } else { None },
            keeps_layers_cached: kind != Kind::Shared || chain.keys.len() > 1,
            waits: Waits::default(),
            fetches: Waits::default(),
            log: Mutex::default(),
            room,
            inherited: chain.keys.len(),
            chain: Mutex::new(chain),
        })
    }

    pub(super) fn chain(&self) -> Chain {
        self.chain.lock().clone()
    }

    pub(super) fn name(&self) -> &'static str {
        match self.kind {
            Kind::Drive | Kind::Scratch | Kind::Changes => "drive",
            Kind::Tree => "tree",
            Kind::Device => "device",
            Kind::Shared => "shared",
            Kind::Recorder => "recorder",
        }
    }

    pub(super) fn write(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.admit(bytes.len())?;
        match self.kind {
            Kind::Drive | Kind::Device | Kind::Scratch | Kind::Changes => {
                self.disk.write_at(bytes, offset)
            }
            Kind::Recorder => self.disk.record(&[(offset, bytes)]),
            Kind::Shared | Kind::Tree => Err(io::ErrorKind::ReadOnlyFilesystem.into()),
        }
    }

    /// Refuses a write of `length` bytes that would take more of the reserve than this export may.
    pub(super) fn admit(&self, length: usize) -> io::Result<()> {
        self.room.admit(length, || match self.kind {
            Kind::Drive | Kind::Device => Writer::Guest { taken: self.taken() },
            Kind::Recorder | Kind::Changes => Writer::Pause,
            Kind::Scratch | Kind::Shared | Kind::Tree => Writer::NewWork,
        })
    }

    /// The space that its top takes on the host's disk.
    pub(super) fn taken(&self) -> u64 {
        let mut blocks = 0;
        self.disk.with_top_file(|top| blocks = top.file().metadata().map_or(0, |it| it.blocks()));
        blocks * 512
    }

    pub(super) fn is_greedy(&self) -> bool {
        self.room.is_greedy(self.taken())
    }

    /// Runs a transfer that may wait for a shared store or a registry.
    pub(super) fn fetching<T>(&self, transfer: impl FnOnce() -> T) -> T {
        let (_waiting, done) = (self.fetches.begin(), transfer());
        self.note_slow_fetches();
        done
    }

    fn note_slow_fetches(&self) {
        if self.fetches.longest().is_some_and(|waited| waited > SLOW_FETCH) {
            self.disturb(Disturbed::DiskHeld, "a read waited for the store");
        }
    }

    /// A guest never uses a recorder itself, and a capture that fails says so to its caller.
    pub(super) fn disturb(&self, kind: Disturbed, detail: impl Into<String>) {
        if self.kind != Kind::Recorder {
            self.log.lock().note(kind, detail);
        }
    }

    pub(super) fn disturbances(&self, since: Time) -> Vec<Disturbance> {
        self.note_slow_fetches();
        self.log.lock().since(since).collect()
    }

    /// Whether a write that failed with `error` is to be tried again when there may be room.
    pub(super) fn waits_after(&self, error: &io::Error) -> bool {
        matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
            && matches!(self.kind, Kind::Drive | Kind::Device)
            && !self.waits.is_abandoned()
    }

    /// QEMU's balloon punches holes in the file that it maps, and fails if it cannot.
    pub(super) fn zero(&self, offset: u64, length: u64) -> io::Result<()> {
        if self.kind == Kind::Shared { Ok(()) } else { self.disk.zero(offset, length) }
    }

    /// Writes back the top and the layers that were once its top, and drops them from the host's cache.
    pub(super) fn page_out(&self, store: &Store) -> io::Result<()> {
        // A handle of its own, so that a seal does not wait for the host's disk.
        let mut top = None;
        self.disk.with_top_file(|staged| top = Some(staged.file().try_clone()));
        if let Some(top) = top.transpose()? {
            top.sync_data()?;
            fadvise(top, 0, None, Advice::DontNeed)?;
        }
        self.chain().keys[self.inherited..].iter().try_for_each(|key| store.page_out(&key.id))
    }

    pub(super) fn seal(
        &self,
        store: &Store,
        chains: &Chains,
    ) -> Result<Vec<BlobId>, SealError<StoreError>> {
        let mut chain = self.chain.lock();
        let id = BlobId::random();
        let mut key = None;
        let stack = self.disk.seal(crate::identity(&id), |top| {
            let blob = store.commit(top, &id)?;
            key = Some(BlobKey { id: id.clone(), stamp: blob.stamp() });
            Ok(BlobSource(blob))
        })?;
        if let Some(stack) = stack {
            *chain = Chain { keys: chain.keys.iter().cloned().chain(key).collect(), stack };
            // The next start is likely to be from what has just been captured.
            chains.remember(&chain);
        }
        Ok(chain.ids())
    }
}

/// An unused drive has no layers, and a guest says for itself that a disk cannot be mounted.
fn filesystem_of(chain: &Chain, size: u64) -> io::Result<Option<Filesystem>> {
    let stack = chain.stack.clone();
    match Filesystem::open(Box::new(move |buffer, at| stack.read_at(buffer, at)), size) {
        Err(error) if Damaged::is(&error) => {
            chain.keys.last().inspect(|top| tracing::warn!("layer {}: {error}", top.id));
            Ok(None)
        }
        opened => opened.map(Some),
    }
}

/// Keeps the kind, by which a write knows that the disk is full.
fn staging_error(error: StoreError) -> io::Error {
    let kind = match &error {
        StoreError::Directory { source, .. } => source.kind(),
        _ => io::ErrorKind::Other,
    };
    io::Error::new(kind, causes(&error))
}
