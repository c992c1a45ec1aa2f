//! Layers read as one disk, through one index.

use std::ops::Range;
use std::sync::Arc;
use std::{fmt, io};

use crate::sector::{covering, overlap};
use crate::source::check_bounds;
use crate::{FileSector, Layer, MAX_DISK_SIZE, Sector};

/// Sectors whose data is in one piece of one layer. Zeros have no run.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Run {
    pub(crate) start: Sector,
    pub(crate) end: Sector,
    at: FileSector,
    /// Counted from the bottom.
    pub(crate) layer: usize,
}

impl Run {
    /// What is left of it from `start` on.
    fn skip_to(self, start: Sector) -> Self {
        let start = start.max(self.start);
        Self { start, at: self.at + (start - self.start), ..self }
    }
}

/// Any number of layers. It is immutable and cheap to clone.
#[derive(Clone, Default)]
pub struct Stack {
    layers: Arc<Vec<Arc<Layer>>>,
    /// Ascending and not overlapping.
    runs: Arc<Vec<Run>>,
}

impl Stack {
    /// This stack with `layer` on top. It takes one pass over the two indexes.
    #[must_use]
    pub fn with(&self, layer: Arc<Layer>) -> Self {
        let mut runs = Vec::with_capacity(self.runs.len() + 2 * layer.extents.len());
        // Everything before `done` is merged, and `below` is the runs that end after it.
        let (mut below, mut done) = (&self.runs[..], Sector(0));
        for extent in &layer.extents {
            let ended = count_ended(below, extent.start);
            copy_from(&mut runs, &below[..ended], done);
            below = &below[ended..];
            if let Some(cut) = below.first().map(|run| run.skip_to(done))
                && cut.start < extent.start
            {
                runs.push(Run { end: extent.start, ..cut });
            }
            if let Some(at) = extent.data {
                runs.push(Run { start: extent.start, end: extent.end, at, layer: self.depth() });
            }
            below = &below[count_ended(below, extent.end)..];
            done = extent.end;
        }
        copy_from(&mut runs, below, done);
        runs.shrink_to_fit();
        let layers = self.layers.iter().cloned().chain([layer]).collect();
        Self { layers: Arc::new(layers), runs: Arc::new(runs) }
    }

    /// Bottom first.
    pub fn layers(&self) -> &[Arc<Layer>] {
        &self.layers
    }

    pub fn depth(&self) -> usize {
        self.layers.len()
    }

    /// The disk's size in bytes, according to the highest layer that gives one.
    pub fn size(&self) -> u64 {
        self.layers.iter().rev().map(|layer| layer.size).find(|&size| size != 0).unwrap_or(0)
    }

    /// The sector from which everything reads as zeros.
    pub fn data_end(&self) -> Sector {
        self.runs.last().map_or(Sector(0), |run| run.end)
    }

    /// The sectors that have data, in ascending order.
    pub fn data(&self) -> impl Iterator<Item = Range<Sector>> {
        self.runs.iter().map(|run| run.start..run.end)
    }

    /// The memory taken by the merged index and the layers' own.
    pub fn index_bytes(&self) -> usize {
        let own = self.layers.iter();
        let own = own.map(|layer| size_of_val(layer.extents()) + layer.source.table_bytes());
        size_of_val(&self.runs[..]) + own.sum::<usize>()
    }

    /// Reads at any alignment. What no layer maps is zero, also past [`Stack::size`].
    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        check_bounds(offset, buffer.len() as u64, MAX_DISK_SIZE)?;
        let mut filled = 0;
        for run in self.runs_in(&covering(offset, buffer.len() as u64)) {
            let (part, skip) = overlap(&(run.start..run.end), offset, buffer.len());
            buffer[filled..part.start].fill(0);
            filled = part.end;
            self.layers[run.layer]
                .source
                .read_exact_at(&mut buffer[part], run.at.offset() + skip)?;
        }
        buffer[filled..].fill(0);
        Ok(())
    }

    /// The runs that overlap `range`, whole.
    pub(crate) fn runs_in(&self, range: &Range<Sector>) -> &[Run] {
        let rest = &self.runs[self.runs.partition_point(|run| run.end <= range.start)..];
        &rest[..rest.partition_point(|run| run.start < range.end)]
    }

    /// The shortest part of `range` that has all of its data.
    pub(crate) fn data_within(&self, range: &Range<Sector>) -> Option<Range<Sector>> {
        let runs = self.runs_in(range);
        Some(runs.first()?.start.max(range.start)..runs.last()?.end.min(range.end))
    }
}

/// How many runs end by `at`. The search doubles from the front, so the whole merge is linear at
/// worst, and a small layer over a large index costs little more than copying it.
fn count_ended(runs: &[Run], at: Sector) -> usize {
    let mut bound = 0;
    while bound < runs.len() && runs[bound].end <= at {
        bound = 2 * bound + 1;
    }
    let low = bound / 2;
    low + runs[low..bound.min(runs.len())].partition_point(|run| run.end <= at)
}

/// Appends `runs`, less what the first has before `start`.
fn copy_from(merged: &mut Vec<Run>, runs: &[Run], start: Sector) {
    if let Some((first, rest)) = runs.split_first() {
        merged.push(first.skip_to(start));
        merged.extend_from_slice(rest);
    }
}

impl fmt::Debug for Stack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let runs = self.runs.len();
        f.debug_struct("Stack").field("depth", &self.depth()).field("runs", &runs).finish()
    }
}
