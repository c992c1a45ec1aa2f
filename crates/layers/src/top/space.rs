//! Which sectors of a top's file are free.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use crate::lsmt::FIRST_DATA;
use crate::sector::PAGE_SECTORS;
use crate::{FileSector, Sector};

/// How many holes that may be too tight to align in are tried before one that surely is not.
const TIGHT_TRIES: usize = 4;

#[derive(Debug)]
pub(super) struct Space {
    /// Everything from here on is free.
    end: FileSector,
    /// The length of each hole before `end`. No two touch.
    holes: BTreeMap<FileSector, u64>,
    by_length: BTreeSet<(u64, FileSector)>,
}

impl Default for Space {
    fn default() -> Self {
        Self { end: FIRST_DATA, holes: BTreeMap::new(), by_length: BTreeSet::new() }
    }
}

impl Space {
    pub(super) fn end(&self) -> FileSector {
        self.end
    }

    /// Finds room in which each sector has the same place in its page as on the disk, so that a
    /// page of the disk is one page of the host's cache.
    pub(super) fn allocate(&mut self, sectors: &Range<Sector>) -> FileSector {
        let length = sectors.end - sectors.start;
        let align = |at: FileSector| at + sectors.start.0.wrapping_sub(at.0) % PAGE_SECTORS;
        let at_least = |length| self.by_length.range((length, FileSector(0))..).copied();
        let hole = (at_least(length).take(TIGHT_TRIES))
            .chain(at_least(length + PAGE_SECTORS - 1))
            .find(|&(room, at)| align(at) + length <= at + room);
        let (from, to) = match hole {
            Some((room, at)) => {
                self.remove_hole(at, room);
                (at, at + room)
            }
            None => {
                let from = self.end;
                self.end = align(from) + length;
                (from, self.end)
            }
        };
        let at = align(from);
        self.add_hole(from, at - from);
        self.add_hole(at + length, to - (at + length));
        at
    }

    pub(super) fn free(&mut self, mut at: FileSector, mut length: u64) {
        if let Some((&before, &room)) = self.holes.range(..at).next_back()
            && before + room == at
        {
            self.remove_hole(before, room);
            (at, length) = (before, length + room);
        }
        if let Some(&room) = self.holes.get(&(at + length)) {
            self.remove_hole(at + length, room);
            length += room;
        }
        if at + length == self.end {
            self.end = at;
        } else {
            self.add_hole(at, length);
        }
    }

    fn add_hole(&mut self, at: FileSector, length: u64) {
        if length > 0 {
            self.holes.insert(at, length);
            self.by_length.insert((length, at));
        }
    }

    fn remove_hole(&mut self, at: FileSector, length: u64) {
        self.holes.remove(&at);
        self.by_length.remove(&(length, at));
    }
}
