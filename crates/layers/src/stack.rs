//! Layers read as one disk, through one index.

use std::ops::Range;
use std::sync::Arc;
use std::{fmt, io};

use crate::sector::{covering, overlap};
use crate::source::check_bounds;
use crate::{FileSector, Layer, MAX_DISK_SIZE, Sector};

/// Sectors whose data is in one piece of one layer. Zeros have no span.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    pub(crate) start: Sector,
    pub(crate) end: Sector,
    at: FileSector,
    /// The layer's index, counted from the bottom.
    pub(crate) layer: usize,
}

impl Span {
    /// The part of the span from `start` on.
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
    spans: Arc<Vec<Span>>,
}

impl Stack {
    /// This stack with `layer` on top. It takes one pass over the two indexes.
    #[must_use]
    pub fn with(&self, layer: Arc<Layer>) -> Self {
        let mut spans = Vec::with_capacity(self.spans.len() + 2 * layer.extents.len());
        // Everything before `done` is merged, and `below` is the spans that end after it.
        let (mut below, mut done) = (&self.spans[..], Sector(0));
        for extent in &layer.extents {
            let ended = count_ended(below, extent.start);
            copy_from(&mut spans, &below[..ended], done);
            below = &below[ended..];
            if let Some(cut) = below.first().map(|span| span.skip_to(done))
                && cut.start < extent.start
            {
                spans.push(Span { end: extent.start, ..cut });
            }
            if let Some(at) = extent.data {
                spans.push(Span { start: extent.start, end: extent.end, at, layer: self.depth() });
            }
            below = &below[count_ended(below, extent.end)..];
            done = extent.end;
        }
        copy_from(&mut spans, below, done);
        spans.shrink_to_fit();
        let layers = self.layers.iter().cloned().chain([layer]).collect();
        Self { layers: Arc::new(layers), spans: Arc::new(spans) }
    }

    /// The layers, from the bottom up.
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
        self.spans.last().map_or(Sector(0), |span| span.end)
    }

    /// The sectors that have data, in ascending order.
    pub fn data(&self) -> impl Iterator<Item = Range<Sector>> {
        self.spans.iter().map(|span| span.start..span.end)
    }

    /// The memory taken by the merged index and the layers' own.
    pub fn index_bytes(&self) -> usize {
        let own = self.layers.iter();
        let own = own.map(|layer| size_of_val(layer.extents()) + layer.source.table_bytes());
        size_of_val(&self.spans[..]) + own.sum::<usize>()
    }

    /// Reads at any alignment. What no layer maps is zero, also past [`Stack::size`].
    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        check_bounds(offset, buffer.len() as u64, MAX_DISK_SIZE)?;
        let mut filled = 0;
        for span in self.spans_in(&covering(offset, buffer.len() as u64)) {
            let (part, skip) = overlap(&(span.start..span.end), offset, buffer.len());
            buffer[filled..part.start].fill(0);
            filled = part.end;
            let source = &self.layers[span.layer].source;
            source.read_exact_at(&mut buffer[part], span.at.offset() + skip)?;
        }
        buffer[filled..].fill(0);
        Ok(())
    }

    /// The spans that overlap `range`, whole.
    pub(crate) fn spans_in(&self, range: &Range<Sector>) -> &[Span] {
        let rest = &self.spans[self.spans.partition_point(|span| span.end <= range.start)..];
        &rest[..rest.partition_point(|span| span.start < range.end)]
    }

    /// The shortest part of `range` that has all of its data.
    pub(crate) fn data_within(&self, range: &Range<Sector>) -> Option<Range<Sector>> {
        let spans = self.spans_in(range);
        Some(spans.first()?.start.max(range.start)..spans.last()?.end.min(range.end))
    }
}

/// How many spans end by `at`. The search doubles from the front, so the whole merge is linear at
/// worst, and a small layer over a large index costs little more than copying it.
fn count_ended(spans: &[Span], at: Sector) -> usize {
    let mut bound = 0;
    while bound < spans.len() && spans[bound].end <= at {
        bound = 2 * bound + 1;
    }
    let low = bound / 2;
    low + spans[low..bound.min(spans.len())].partition_point(|span| span.end <= at)
}

/// Appends `spans`, less what the first has before `start`.
fn copy_from(merged: &mut Vec<Span>, spans: &[Span], start: Sector) {
    if let Some((first, rest)) = spans.split_first() {
        merged.push(first.skip_to(start));
        merged.extend_from_slice(rest);
    }
}

impl fmt::Debug for Stack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let spans = self.spans.len();
        f.debug_struct("Stack").field("depth", &self.depth()).field("runs", &spans).finish()
    }
}
