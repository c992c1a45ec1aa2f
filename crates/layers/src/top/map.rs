//! The index of a top, while it still changes.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::{Extent, Sector};

/// Extents that do not overlap, by their end, so that one search finds the first in a range.
#[derive(Debug, Default)]
pub(super) struct ExtentMap(BTreeMap<Sector, Extent>);

impl ExtentMap {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn to_vec(&self) -> Vec<Extent> {
        self.0.values().copied().collect()
    }

    fn overlapping(&self, range: &Range<Sector>) -> impl Iterator<Item = &Extent> {
        let later = self.0.range(range.start + 1..).map(|(_, extent)| extent);
        later.take_while(|extent| extent.start < range.end)
    }

    /// The parts of extents that are in `range`.
    pub(super) fn within(&self, range: &Range<Sector>) -> Vec<Extent> {
        self.overlapping(range).map(|extent| extent.clip(range)).collect()
    }

    /// Unmaps `range`, and returns what was there.
    pub(super) fn remove(&mut self, range: &Range<Sector>) -> Vec<Extent> {
        let mut removed: Vec<_> = self.overlapping(range).copied().collect();
        for extent in &mut removed {
            self.0.remove(&extent.end);
            for rest in [extent.start..range.start, range.end..extent.end] {
                if !rest.is_empty() {
                    self.0.insert(rest.end, extent.clip(&rest));
                }
            }
            *extent = extent.clip(range);
        }
        removed
    }

    /// Maps sectors that are unmapped or zeroed.
    pub(super) fn insert(&mut self, mut extent: Extent) {
        self.remove(&extent.range());
        if let Some(&before) = self.0.get(&extent.start)
            && before.is_continued_by(&extent)
        {
            self.0.remove(&before.end);
            extent = Extent { end: extent.end, ..before };
        }
        match self.0.range_mut(extent.end + 1..).next() {
            Some((_, after)) if extent.is_continued_by(after) => {
                *after = Extent { end: after.end, ..extent };
            }
            _ => drop(self.0.insert(extent.end, extent)),
        }
    }
}
