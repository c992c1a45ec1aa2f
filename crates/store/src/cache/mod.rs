//! Plain chunks of remote blobs, in a fixed number of slots on the local disk.
//!
//! Readers wait for no I/O but their own, and pin nothing. One copies a slot and then asks whether
//! it changed hands meanwhile, in which case the read was a miss.

mod slab;
mod slots;

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, RwLock};

use self::slab::Slab;
pub(crate) use self::slots::Admission;
use self::slots::{Place, Slots};
use crate::chunk::{BlobKey, ChunkKey};
use crate::network::Counter;
use crate::page_cache::PageCache;

#[derive(Debug, Default)]
pub(crate) struct Cache {
    dir: PathBuf,
    pub(crate) limit: u64,
    /// The number of slots.
    pub(crate) capacity: usize,
    /// Made for the first chunk, so that a store without remote blobs has no cache.
    slab: OnceLock<Slab>,
    making_slab: Mutex<()>,
    /// Shared by those who write to the slab, so that none is left once another process has it.
    closed: RwLock<bool>,
    slots: Mutex<Slots>,
    /// Whether the last chunk could not be written.
    failing: AtomicBool,
    pages: Arc<PageCache>,
    pub(crate) hits: Counter,
    pub(crate) misses: Counter,
}

impl Cache {
    /// With a `limit` of 0 it holds nothing, and leaves `dir` alone.
    pub(crate) fn open(dir: &Path, limit: u64, pages: Arc<PageCache>) -> io::Result<Self> {
        let capacity = slab::capacity(limit);
        let (mut slots, slab) = (Slots::new(capacity), OnceLock::new());
        if capacity > 0 && Slab::exists(dir) {
            let found = Slab::open(dir, capacity)?;
            found.load(|record| {
                let Some(slot) = slots.grow() else { return };
                if !record.is_some_and(|slab::Record { key, length, checksum }| {
                    slots.fill(slot, key, length, Some(checksum), Admission::Wanted)
                }) {
                    slots.give_back(slot);
                }
            })?;
            slab.get_or_init(|| found);
        }
        let (dir, slots) = (dir.to_owned(), Mutex::new(slots));
        Ok(Self { dir, limit, capacity, slab, slots, pages, ..Self::default() })
    }

    /// Lets another process have the files. From now on nothing is found or kept.
    pub(crate) fn close(&self) {
        *self.closed.write() = true;
        self.slots.lock().close();
        self.slab.get().map(Slab::unlock);
    }

    pub(crate) fn bytes(&self) -> u64 {
        slab::bytes(self.slots.lock().used())
    }

    pub(crate) fn blobs(&self) -> Vec<BlobKey> {
        self.slots.lock().blobs().collect()
    }

    /// About how many [spare](Admission::Spare) chunks fit at once.
    pub(crate) fn spare(&self) -> usize {
        self.slots.lock().spare()
    }

    /// How many chunks are worth fetching before they are asked for.
    pub(crate) fn room(&self) -> usize {
        if self.failing.load(Ordering::Relaxed) { 0 } else { self.capacity }
    }

    pub(crate) fn contains(&self, key: ChunkKey) -> bool {
        self.slots.lock().find(key).is_some()
    }

    /// Whether the chunk is cached. If so, this counts as a use, which delays its eviction.
    pub(crate) fn want(&self, key: ChunkKey) -> bool {
        let mut slots = self.slots.lock();
        slots.find(key).map(|place| slots.note_use(place)).is_some()
    }

    /// Counts a read that was served from the chunk on its way here.
    pub(crate) fn note_read(&self, key: ChunkKey, bytes: &Range<usize>) {
        let mut slots = self.slots.lock();
        let (Some(place), Some(slab)) = (slots.find(key), self.slab.get()) else { return };
        slots.note_read(place, bytes);
        drop(slots);
        let offset = slab::offset(place.slot) + bytes.start as u64;
        self.pages.note_read(&slab.chunks, offset, bytes.len());
    }

    /// Fills `buffer` from `skip` bytes into the chunk. After a miss, its contents mean nothing.
    pub(crate) fn read(&self, key: ChunkKey, skip: usize, buffer: &mut [u8]) -> bool {
        let Some(place) = self.slots.lock().find(key) else { return false };
        self.read_place(key, place, skip, buffer)
    }

    pub(crate) fn read_whole(&self, key: ChunkKey) -> Option<Vec<u8>> {
        let place = self.slots.lock().find(key)?;
        let mut bytes = vec![0; place.length];
        self.read_place(key, place, 0, &mut bytes).then_some(bytes)
    }

    fn read_place(&self, key: ChunkKey, place: Place, skip: usize, buffer: &mut [u8]) -> bool {
        let Some(slab) = self.slab.get() else { return false };
        let (part, start) = (skip..skip + buffer.len(), slab::offset(place.slot));
        let good = part.end <= place.length
            && match place.unchecked {
                None => self.pages.read(&slab.chunks, buffer, start + skip as u64).is_ok(),
                Some(checksum) => {
                    let mut whole = vec![0; place.length];
                    let read = self.pages.read(&slab.chunks, &mut whole, start);
                    buffer.copy_from_slice(&whole[part.clone()]);
                    read.is_ok() && key.checksum(&whole) == checksum
                }
            };
        let mut slots = self.slots.lock();
        if !slots.is_current(place) {
            return false;
        }
        if good {
            slots.mark_checked(place);
            slots.note_read(place, &part);
        } else {
            slots.take_out(place.slot);
            slots.give_back(place.slot);
        }
        good
    }

    /// Keeps the chunk if it can, and says whether it is here now.
    pub(crate) fn insert(&self, key: ChunkKey, bytes: &[u8], admission: Admission) -> bool {
        let closed = self.closed.read();
        if *closed || self.capacity == 0 {
            return false;
        }
        if self.contains(key) {
            return true;
        }
        let written = self.write(key, bytes, admission);
        if !self.failing.swap(written.is_err(), Ordering::Relaxed)
            && let Err(error) = &written
        {
            tracing::warn!("cannot write to the cache in {}: {error}", self.dir.display());
        }
        let (Ok(Some(slot)), Some(slab)) = (written, self.slab.get()) else { return false };
        if !self.slots.lock().fill(slot, key, bytes.len(), None, admission) {
            self.release(slab, vec![slot]);
        }
        true
    }

    fn write(
        &self,
        key: ChunkKey,
        bytes: &[u8],
        admission: Admission,
    ) -> io::Result<Option<usize>> {
        let slab = self.slab()?;
        let write = |slot| {
            let written = slab.write(slot, key, bytes).map(|()| Some(slot));
            written.inspect_err(|_| self.slots.lock().give_back(slot))
        };
        let free = self.slots.lock().take_free();
        let first = free.map_or(Ok(None), |slot| {
            slab.check_space().inspect_err(|_| self.slots.lock().give_back(slot))?;
            write(slot)
        });
        if let Ok(Some(_)) = first {
            return first;
        }
        // On a full disk a slot that is in use has blocks, where a free one has none.
        let evicted = self.slots.lock().evict(admission);
        evicted.map_or(first, write)
    }

    fn slab(&self) -> io::Result<&Slab> {
        let _making = self.making_slab.lock();
        if let Some(slab) = self.slab.get() {
            return Ok(slab);
        }
        let slab = Slab::open(&self.dir, self.capacity)?;
        Ok(self.slab.get_or_init(|| slab))
    }

    /// Drops all that is cached of a blob.
    pub(crate) fn purge(&self, blob: BlobKey) {
        let closed = self.closed.read();
        if let (Some(slab), false) = (self.slab.get(), *closed) {
            let slots = self.slots.lock().take_out_blob(blob);
            self.release(slab, slots);
        }
    }

    fn release(&self, slab: &Slab, mut slots: Vec<usize>) {
        slots.sort_unstable();
        // Before anyone can take them, or this would clear their chunk.
        slab.clear(&slots);
        let mut all = self.slots.lock();
        slots.into_iter().rev().for_each(|slot| all.give_back(slot));
    }
}
