//! Which chunk is in which slot, and which is evicted next. The policy is S3-FIFO.
//!
//! A new chunk waits in a small queue, and passes to the main one only if it is used again. So a
//! scan, which uses nothing twice, flows through a tenth of the cache and leaves the rest alone.

use std::collections::HashMap;
use std::ops::Range;

use hashlink::LinkedHashSet;

use crate::chunk::{BlobKey, CHUNK, ChunkKey};

const MAX_USES: u8 = 3;
/// Bytes for each bit of [`Slot::read`].
const GRAIN: usize = CHUNK / 64;

/// Why a chunk is offered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Admission {
    /// It is being read, or is likely to be.
    Read,
    /// It was asked for ahead of its use, which it must last until.
    Wanted,
    /// It happens to be at hand, and is not worth a chunk that has been used again.
    Spare,
}

/// A chunk in a slot.
#[derive(Clone, Copy, Debug)]
pub(super) struct Place {
    pub(super) slot: usize,
    /// Changes before the slot's bytes do.
    generation: u64,
    pub(super) length: usize,
    /// The checksum of a chunk that an earlier process wrote, until it has been checked.
    pub(super) unchecked: Option<u32>,
}

#[derive(Debug, Default)]
struct Slot {
    key: Option<ChunkKey>,
    generation: u64,
    length: usize,
    unchecked: Option<u32>,
    /// Which parts have been read. Reading a chunk piece by piece is one use, not many.
    read: u64,
    in_main: bool,
    /// How many more times it goes round the main queue.
    uses: u8,
}

/// A slot is free, or in one queue, or out with a caller who is changing its bytes.
#[derive(Debug, Default)]
pub(super) struct Slots {
    capacity: usize,
    slots: Vec<Slot>,
    free: Vec<usize>,
    places: HashMap<BlobKey, HashMap<u64, usize>>,
    small: LinkedHashSet<usize>,
    main: LinkedHashSet<usize>,
    /// Chunks that were read once and left the small queue. One that returns goes to the main one.
    ghosts: LinkedHashSet<ChunkKey>,
}

impl Slots {
    pub(super) fn new(capacity: usize) -> Self {
        Self { capacity, ..Self::default() }
    }

    /// Forgets every chunk.
    pub(super) fn close(&mut self) {
        (0..self.slots.len()).for_each(|slot| self.take_out(slot));
    }

    pub(super) fn used(&self) -> usize {
        self.small.len() + self.main.len()
    }

    pub(super) fn blobs(&self) -> impl Iterator<Item = BlobKey> {
        self.places.keys().copied()
    }

    /// About how many [spare](Admission::Spare) chunks fit at once.
    pub(super) fn spare(&self) -> usize {
        self.capacity - self.main.len()
    }

    pub(super) fn find(&self, key: ChunkKey) -> Option<Place> {
        let slot = *self.places.get(&key.blob)?.get(&key.number)?;
        let Slot { generation, length, unchecked, .. } = self.slots[slot];
        Some(Place { slot, generation, length, unchecked })
    }

    /// Whether the slot has held the same chunk since [`Slots::find`].
    pub(super) fn is_current(&self, place: Place) -> bool {
        self.slots[place.slot].generation == place.generation
    }

    pub(super) fn mark_checked(&mut self, place: Place) {
        self.slots[place.slot].unchecked = None;
    }

    pub(super) fn note_read(&mut self, place: Place, bytes: &Range<usize>) {
        // A grain counts for the read that has its first byte, so neighbours share none.
        let below = |byte: usize| match byte.div_ceil(GRAIN) {
            64.. => u64::MAX,
            grains => (1 << grains) - 1,
        };
        let (slot, grains) = (&mut self.slots[place.slot], below(bytes.end) & !below(bytes.start));
        let again = slot.read & grains != 0;
        slot.read |= grains;
        if again {
            self.note_use(place);
        }
    }

    /// Counts a use of the chunk after its first.
    pub(super) fn note_use(&mut self, place: Place) {
        let slot = &mut self.slots[place.slot];
        if slot.in_main {
            slot.uses = MAX_USES.min(slot.uses + 1);
        } else {
            slot.in_main = true;
            self.small.remove(&place.slot);
            self.main.insert(place.slot);
        }
    }

    /// Takes out a slot that holds nothing, if there is one.
    pub(super) fn take_free(&mut self) -> Option<usize> {
        self.free.pop().or_else(|| self.grow())
    }

    /// Takes out the next slot that has never been used.
    pub(super) fn grow(&mut self) -> Option<usize> {
        (self.slots.len() < self.capacity).then(|| {
            self.slots.push(Slot::default());
            self.slots.len() - 1
        })
    }

    /// Takes out the slot of the chunk that is least likely to be read.
    pub(super) fn evict(&mut self, admission: Admission) -> Option<usize> {
        loop {
            let small = admission == Admission::Spare || self.small.len() * 10 > self.used();
            let at = if small { self.small.pop_front() } else { self.main.pop_front() }?;
            let slot = &mut self.slots[at];
            if slot.uses > 0 {
                slot.uses -= 1;
                self.main.insert(at);
                continue;
            }
            if small && slot.read != 0 {
                self.ghosts.extend(slot.key);
                if self.ghosts.len() > self.capacity {
                    self.ghosts.pop_front();
                }
            }
            self.take_out(at);
            return Some(at);
        }
    }

    /// Forgets the slot's chunk, and leaves the slot with the caller.
    pub(super) fn take_out(&mut self, at: usize) {
        let slot = &mut self.slots[at];
        if let Some(key) = slot.key
            && let Some(chunks) = self.places.get_mut(&key.blob)
        {
            chunks.remove(&key.number);
            if chunks.is_empty() {
                self.places.remove(&key.blob);
            }
        }
        *slot = Slot { generation: slot.generation + 1, ..Slot::default() };
        self.small.remove(&at);
        self.main.remove(&at);
    }

    pub(super) fn take_out_blob(&mut self, blob: BlobKey) -> Vec<usize> {
        let slots: Vec<_> = self.places.remove(&blob).unwrap_or_default().into_values().collect();
        slots.iter().for_each(|&slot| self.take_out(slot));
        slots
    }

    pub(super) fn give_back(&mut self, slot: usize) {
        self.free.push(slot);
    }

    /// Queues a slot that now holds `key`. Returns false if another slot holds `key` already.
    pub(super) fn fill(
        &mut self,
        at: usize,
        key: ChunkKey,
        length: usize,
        unchecked: Option<u32>,
        admission: Admission,
    ) -> bool {
        if self.find(key).is_some() {
            return false;
        }
        self.places.entry(key.blob).or_default().insert(key.number, at);
        let slot = &mut self.slots[at];
        (slot.key, slot.length, slot.unchecked) = (Some(key), length, unchecked);
        slot.in_main = match admission {
            Admission::Read => self.ghosts.remove(&key),
            Admission::Wanted => true,
            Admission::Spare => false,
        };
        if slot.in_main { &mut self.main } else { &mut self.small }.insert(at)
    }
}
