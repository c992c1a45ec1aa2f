//! Writing pages of memory, of which only those that have changed are stored.

use std::borrow::Borrow;
use std::fs::File;
use std::io;
use std::ops::Range;

use super::{Disk, State};
use crate::range_lock::Access;
use crate::sector::{PAGE_SECTORS, covering, in_memory};
use crate::source::check_bounds;
use crate::top::gaps;
use crate::{PAGE, Sector, is_zero};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Verdict {
    Zero,
    Unchanged,
    Changed,
}

impl<F: Borrow<File>> Disk<F> {
    /// Has the effect of [`Disk::write_at`] for each offset and its bytes, which must ascend
    /// without overlap. A page of zeros takes no space, and neither does one that this disk has
    /// already been given, sealed since or not. Whole pages never cause a read of the layers that
    /// the disk started with: those may be far away.
    pub fn record(&self, spans: &[(u64, &[u8])]) -> io::Result<()> {
        self.record_above(self.original_depth, spans)
    }

    /// As [`Disk::record`], taking all layers above the `depth` bottom ones as given already.
    pub fn record_above(&self, depth: usize, spans: &[(u64, &[u8])]) -> io::Result<()> {
        let depth = depth.min(self.original_depth);
        let mut end = 0;
        for &(offset, bytes) in spans {
            if offset < end {
                return Err(io::Error::new(io::ErrorKind::InvalidInput, "the runs do not ascend"));
            }
            check_bounds(offset, bytes.len() as u64, self.size)?;
            end = offset + bytes.len() as u64;
        }
        let start = spans.first().map_or(0, |span| span.0);
        self.locked(start, end - start, Access::Write, |state| {
            let (mut changed, mut scratch) = (Vec::new(), Vec::new());
            for &(offset, bytes) in spans {
                let to_boundary = in_memory(offset.next_multiple_of(PAGE as u64) - offset);
                let (head, rest) = bytes.split_at(to_boundary.min(bytes.len()));
                let (pages, tail) = rest.split_at(rest.len() - rest.len() % PAGE);
                let pages_offset = offset + head.len() as u64;
                self.write(state, head, offset)?;
                self.write(state, tail, pages_offset + pages.len() as u64)?;
                if !pages.is_empty() {
                    Self::sift(state, depth, pages, pages_offset, &mut scratch, &mut changed)?;
                }
            }
            self.write_sectors(state, &changed)
        })
    }

    /// Applies the zero pages, and adds those that must be stored to `changed`.
    fn sift<'a>(
        state: &State<F>,
        depth: usize,
        pages: &'a [u8],
        offset: u64,
        scratch: &mut Vec<u8>,
        changed: &mut Vec<(Sector, &'a [u8])>,
    ) -> io::Result<()> {
        let sectors = covering(offset, pages.len() as u64);
        let first_look = |page| if is_zero(page) { Verdict::Zero } else { Verdict::Changed };
        let mut verdicts: Vec<_> = pages.chunks(PAGE).map(first_look).collect();

        for recorded in Self::recorded(state, depth, &sectors) {
            let first = in_memory((recorded.start - sectors.start).div_ceil(PAGE_SECTORS));
            let end = in_memory((recorded.end - sectors.start) / PAGE_SECTORS).max(first);
            let length = (end - first) * PAGE;
            if scratch.len() < length {
                *scratch = vec![0; length];
            }
            state.read(&mut scratch[..length], offset + (first * PAGE) as u64)?;
            for (page, old) in (first..end).zip(scratch.chunks(PAGE)) {
                if old == &pages[page * PAGE..][..PAGE] {
                    verdicts[page] = Verdict::Unchanged;
                }
            }
        }

        let mut done = 0;
        for alike in verdicts.chunk_by(PartialEq::eq) {
            let bytes = &pages[done..][..alike.len() * PAGE];
            let range = covering(offset + done as u64, bytes.len() as u64);
            match alike[0] {
                Verdict::Zero => state.zero(&range),
                Verdict::Unchanged => {}
                Verdict::Changed => changed.push((range.start, bytes)),
            }
            done += bytes.len();
        }
        Ok(())
    }

    /// The parts of `range` whose data is in the top or in a layer above the `depth` bottom ones.
    fn recorded(state: &State<F>, depth: usize, range: &Range<Sector>) -> Vec<Range<Sector>> {
        let top = state.top.extents(range);
        let mut parts: Vec<_> =
            top.iter().filter(|e| e.data.is_some()).map(|e| e.range()).collect();
        if state.stack.depth() > depth {
            for gap in gaps(range, &top) {
                let spans = state.stack.spans_in(&gap).iter();
                let own = spans.filter(|span| span.layer >= depth);
                parts.extend(own.map(|span| span.start.max(gap.start)..span.end.min(gap.end)));
            }
        }
        parts.sort_unstable_by_key(|part| part.start);
        parts.dedup_by(|next, last| {
            let touches = last.end == next.start;
            if touches {
                last.end = next.end;
            }
            touches
        });
        parts
    }
}
