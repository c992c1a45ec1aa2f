//! What a layer says about a range of sectors.

use std::ops::Range;

use crate::{FileSector, Sector};

/// Sectors that a layer maps. Unlike an index entry, it may be of any length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub start: Sector,
    pub end: Sector,
    /// Where the first sector is stored. Absent means zeros, which hide the layers below.
    pub data: Option<FileSector>,
}

impl Extent {
    pub fn range(&self) -> Range<Sector> {
        self.start..self.end
    }

    /// The part within `range`, which must overlap it.
    pub(crate) fn clip(&self, range: &Range<Sector>) -> Self {
        let start = self.start.max(range.start);
        let data = self.data.map(|at| at + (start - self.start));
        Self { start, end: self.end.min(range.end), data }
    }

    /// Whether the two can be one extent.
    pub(crate) fn is_continued_by(&self, next: &Self) -> bool {
        self.end == next.start && self.data.map(|at| at + (self.end - self.start)) == next.data
    }

    /// Adds the extent to the end of an ascending list, as part of the last extent if it can be.
    pub(crate) fn append_to(self, extents: &mut Vec<Self>) {
        match extents.last_mut() {
            Some(last) if last.is_continued_by(&self) => last.end = self.end,
            _ => extents.push(self),
        }
    }
}
