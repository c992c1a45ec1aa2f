//! The daemon's table of exports, and the calls that create, seal and release them.

use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::Arc;

use aenv_layers::SECTOR;
use aenv_store::{Staged, Store, StoreError};
use aenv_types::disturbance::Disturbance;
use aenv_types::{BlobId, Time};
use aenv_ublk::{Owner, UblkError};
use hashlink::LinkedHashSet;
use parking_lot::Mutex;

use super::chains::{BlobKey, Chains};
use super::files::Entry;
use super::fuse::Listing;
use super::janitor::Janitor;
use super::room::Room;
use super::served::Served;
use super::transfers::Transfers;
use super::ublk::{Device, LostWrites};
use crate::protocol::{Kind, Lease, Leased, Starving};

/// How many shared files are kept without a user. The kernel can reclaim their pages.
const MAX_UNUSED: usize = 64;

#[derive(Debug, thiserror::Error)]
pub(super) enum ExportError {
    #[error(transparent)]
    Chain(#[from] StoreError),
    #[error("the layers have data up to byte {needed}, past the size of {size} bytes")]
    TooSmall { size: u64, needed: u64 },
    #[error("cannot export {size} bytes")]
    Size { size: u64, source: io::Error },
    #[error("cannot make a block device")]
    Device(#[from] UblkError),
}

#[derive(Debug, thiserror::Error)]
pub(super) enum SealError {
    #[error("the disk daemon does not have this export")]
    Unknown,
    #[error(transparent)]
    Lost(#[from] LostWrites),
    #[error("cannot seal a layer")]
    Top(#[from] aenv_layers::SealError<StoreError>),
}

/// What makes two shared files the same one.
type SharedKey = (Arc<[BlobKey]>, u64, Kind);

#[derive(Debug)]
struct Shared {
    entry: Entry,
    users: usize,
    /// One of its blobs is being deleted, so it is not kept after its last user.
    forgotten: bool,
}

#[derive(Clone, Debug)]
enum Held {
    File(Entry),
    Device(Arc<Device>),
}

impl Held {
    fn served(&self) -> &Arc<Served> {
        match self {
            Self::File(entry) => &entry.served,
            Self::Device(device) => device.served(),
        }
    }
}

#[derive(Debug, Default)]
struct Holders {
    leases: HashMap<Lease, Held>,
    shared: HashMap<SharedKey, Shared>,
    /// The shared files without a user, longest unused first.
    unused: LinkedHashSet<SharedKey>,
}

impl Holders {
    /// Counts one more user of a shared file, if it exists.
    fn join(&mut self, key: &SharedKey) -> Option<Entry> {
        let shared = self.shared.get_mut(key)?;
        shared.users += 1;
        self.unused.remove(key);
        Some(shared.entry.clone())
    }

    /// Counts one user less, and returns the shared file that is to go, if any.
    fn leave(&mut self, key: SharedKey) -> Option<Entry> {
        let shared = self.shared.get_mut(&key)?;
        shared.users -= 1;
        if shared.users > 0 {
            return None;
        }
        let evicted = if shared.forgotten {
            key
        } else {
            self.unused.insert(key);
            (self.unused.len() > MAX_UNUSED).then(|| self.unused.pop_front())??
        };
        self.shared.remove(&evicted).map(|shared| shared.entry)
    }
}

#[derive(Debug)]
pub(super) struct Exports {
    pub(super) store: Store,
    pub(super) room: Arc<Room>,
    chains: Chains,
    files: Listing,
    trees: Listing,
    janitor: Janitor,
    transfers: Arc<Transfers>,
    device_owner: Owner,
    /// Never held across I/O.
    holders: Mutex<Holders>,
}

impl Exports {
    pub(super) fn new(
        store: Store,
        room: Room,
        [files, trees]: [Listing; 2],
        janitor: Janitor,
        transfers: Arc<Transfers>,
        device_owner: Owner,
    ) -> Self {
        let (chains, holders) = (Chains::new(store.clone()), Mutex::default());
        let room = Arc::new(room);
        Self { store, room, chains, files, trees, janitor, transfers, device_owner, holders }
    }

    fn listing(&self, served: &Served) -> &Listing {
        if served.kind == Kind::Tree { &self.trees } else { &self.files }
    }

    fn add(&self, served: Served) -> Entry {
        self.listing(&served).files.add(served)
    }

    fn name(&self, held: &Held) -> String {
        match held {
            Held::File(entry) if entry.served.kind != Kind::Tree => entry.name.clone(),
            Held::File(entry) => self.trees.dir.join(&entry.name).display().to_string(),
            Held::Device(device) => device.path().display().to_string(),
        }
    }

    /// Returns a new lease, and the name of its file or the absolute path of its device or tree.
    pub(super) fn export(
        &self,
        kind: Kind,
        layers: &[BlobId],
        size: u64,
    ) -> Result<(Lease, String), ExportError> {
        let keys = self.chains.keys(layers)?;
        let is_traced = |top: &BlobId| self.store.open_blob(top).is_ok_and(|it| it.is_traced());
        let held = match kind {
            // The kernel has cached what was read of a shared tree, and a trace would miss all that.
            Kind::Tree if layers.last().is_some_and(is_traced) => {
                Held::File(self.add(self.serve(kind, keys, size)?))
            }
            Kind::Shared | Kind::Tree => Held::File(self.share((keys, size, kind))?),
            Kind::Drive | Kind::Scratch | Kind::Recorder | Kind::Changes => {
                Held::File(self.add(self.serve(kind, keys, size)?))
            }
            Kind::Device => {
                let served = self.serve(kind, keys, size)?;
                let device = Device::start(served, self.device_owner, Arc::clone(&self.transfers))?;
                Held::Device(Arc::new(device))
            }
        };
        let (lease, name) = (Lease::random(), self.name(&held));
        self.holders.lock().leases.insert(lease.clone(), held);
        Ok((lease, name))
    }

    fn serve(&self, kind: Kind, keys: Arc<[BlobKey]>, size: u64) -> Result<Served, ExportError> {
        let chain = self.chains.open(keys)?;
        let end = chain.stack.data_end();
        if size.div_ceil(SECTOR) < end.0 {
            return Err(ExportError::TooSmall { size, needed: end.offset() });
        }
        Served::new(kind, chain, size, self.store.clone(), Arc::clone(&self.room))
            .map_err(|source| ExportError::Size { size, source })
    }

    fn share(&self, key: SharedKey) -> Result<Entry, ExportError> {
        if let Some(entry) = self.holders.lock().join(&key) {
            return Ok(entry);
        }
        let served = self.serve(key.2, Arc::clone(&key.0), key.1)?;
        let mut holders = self.holders.lock();
        // Another call may have made the file meanwhile.
        Ok(holders.join(&key).unwrap_or_else(|| {
            let entry = self.add(served);
            holders.shared.insert(key, Shared { entry: entry.clone(), users: 1, forgotten: false });
            entry
        }))
    }

    fn held(&self, lease: &Lease) -> Option<Held> {
        self.holders.lock().leases.get(lease).cloned()
    }

    pub(super) fn leases(&self) -> Vec<Leased> {
        let leases = self.holders.lock().leases.clone();
        let describe = |(lease, held): (Lease, Held)| Leased {
            lease,
            name: self.name(&held),
            layers: held.served().chain().ids(),
        };
        leases.into_iter().map(describe).collect()
    }

    pub(super) fn starving(&self) -> Vec<Starving> {
        let waiting = |(lease, held): (&Lease, &Held)| {
            Some((lease.clone(), held.served().waits.longest()?, Arc::clone(held.served())))
        };
        let waiting: Vec<_> = self.holders.lock().leases.iter().filter_map(waiting).collect();
        let describe = |(lease, waited, served): (_, _, Arc<Served>)| Starving {
            lease,
            taken: served.taken(),
            is_greedy: served.is_greedy(),
            waited,
        };
        waiting.into_iter().map(describe).collect()
    }

    pub(super) fn disturbances(&self, since: Time) -> Vec<(Lease, Disturbance)> {
        let of = |(lease, held): (&Lease, &Held)| {
            let all = held.served().disturbances(since).into_iter();
            Vec::from_iter(all.map(|disturbance| (lease.clone(), disturbance)))
        };
        self.holders.lock().leases.iter().flat_map(of).collect()
    }

    pub(super) fn leased(&self, lease: &Lease) -> Option<Arc<Served>> {
        self.held(lease).map(|held| Arc::clone(held.served()))
    }

    /// Has the host write back and drop what it caches for this export alone.
    pub(super) fn page_out(&self, lease: &Lease) -> io::Result<()> {
        let Some(held) = self.held(lease) else { return Ok(()) };
        if let Held::Device(device) = &held {
            device.page_out()?;
        }
        held.served().page_out(&self.store)
    }

    pub(super) fn seal(&self, lease: &Lease) -> Result<Vec<BlobId>, SealError> {
        let held = self.held(lease).ok_or(SealError::Unknown)?;
        if let Held::Device(device) = &held {
            device.flush()?;
        }
        Ok(held.served().seal(&self.store, &self.chains)?)
    }

    /// A lease that is unknown counts as released.
    pub(super) fn release(&self, lease: &Lease) {
        let Some(held) = self.holders.lock().leases.remove(lease) else { return };
        let served = Arc::clone(held.served());
        served.waits.abandon();
        match held {
            Held::File(entry) if matches!(served.kind, Kind::Shared | Kind::Tree) => {
                let key = (served.chain().keys, served.size, served.kind);
                let mut holders = self.holders.lock();
                let is_shared =
                    holders.shared.get(&key).is_some_and(|it| it.entry.inode == entry.inode);
                let evicted = if is_shared { holders.leave(key) } else { Some(entry) };
                drop(holders);
                return evicted.into_iter().for_each(|entry| self.evict(entry));
            }
            Held::File(entry) => {
                self.files.files.remove(&entry);
                self.files.drop_from_kernel(&entry.name);
                drop(entry);
            }
            Held::Device(device) => drop(device),
        }
        served.disk.with_top_file(Staged::unlink);
        // Closing the top is what frees its blocks and pages, which can take seconds.
        self.janitor.later(move || drop(served));
    }

    pub(super) fn forget(&self, blobs: &[BlobId]) {
        let blobs: HashSet<_> = blobs.iter().collect();
        self.chains.forget(&blobs);
        let mut holders = self.holders.lock();
        let Holders { shared, unused, .. } = &mut *holders;
        let evicted = shared.extract_if(|key, shared| {
            shared.forgotten |= key.0.iter().any(|blob| blobs.contains(&blob.id));
            shared.forgotten && unused.remove(key)
        });
        let evicted: Vec<_> = evicted.map(|(_, shared)| shared.entry).collect();
        drop(holders);
        evicted.into_iter().for_each(|entry| self.evict(entry));
    }

    /// Removes a shared file. The kernel drops its cached pages with its name, which is slow.
    fn evict(&self, entry: Entry) {
        let listing = self.listing(&entry.served).clone();
        listing.files.remove(&entry);
        self.janitor.later(move || {
            let Entry { name, served, .. } = entry;
            drop(served);
            listing.drop_from_kernel(&name);
        });
    }
}
