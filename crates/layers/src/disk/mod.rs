//! A stack under a writable top.

mod record;

use std::borrow::Borrow;
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;
use std::{fmt, io};

use parking_lot::RwLock;

use crate::range_lock::{Access, RangeLock};
use crate::sector::{covering, in_memory, overlap};
use crate::source::check_bounds;
use crate::top::{Top, gaps};
use crate::{Extent, Identity, Layer, MAX_DISK_SIZE, ReadAt, SECTOR, SealError, Sector, Stack};

/// A writable disk whose top is kept in an `F`. Any number of threads may use it at once, at any
/// alignment, and each call is wholly before or wholly after a seal.
pub struct Disk<F> {
    size: u64,
    /// How many layers it started with. Those above them it sealed itself.
    original_depth: usize,
    create_file: Box<dyn Fn() -> io::Result<F> + Send + Sync>,
    /// Held exclusively only to seal.
    state: RwLock<State<F>>,
    /// Stops a read from seeing space that a discard has freed, and two writes sharing a sector.
    ranges: RangeLock,
}

struct State<F> {
    stack: Stack,
    top: Top<F>,
}

impl<F: Borrow<File>> Disk<F> {
    /// A disk of `size` bytes. `create_file` makes an empty file whenever a top first needs one.
    pub fn new(
        stack: Stack,
        size: u64,
        create_file: impl Fn() -> io::Result<F> + Send + Sync + 'static,
    ) -> io::Result<Self> {
        if size > MAX_DISK_SIZE {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "a disk holds at most 64 TiB"));
        }
        Ok(Self {
            size,
            original_depth: stack.depth(),
            create_file: Box::new(create_file),
            state: RwLock::new(State { stack, top: Top::new() }),
            ranges: RangeLock::default(),
        })
    }

    /// Layers never change and may be far away, so they are read with no lock held: neither a write
    /// nor a seal waits for them.
    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let mut rest = None;
        self.locked(offset, buffer.len() as u64, Access::Read, |state| {
            rest = Some((state.read_top(buffer, offset)?, state.stack.clone()));
            Ok(())
        })?;
        rest.map_or(Ok(()), |(top, stack)| read_below(&stack, &top, buffer, offset))
    }

    /// After a failure, each sector holds either its old bytes or its new ones.
    pub fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let write = |state: &State<F>| self.write(state, bytes, offset);
        self.locked(offset, bytes.len() as u64, Access::Write, write)
    }

    /// Makes a range read as zeros, and frees the space that it has in the top.
    pub fn zero(&self, offset: u64, length: u64) -> io::Result<()> {
        self.locked(offset, length, Access::Write, |state| {
            let end = offset + length;
            let whole_start = offset.next_multiple_of(SECTOR).min(end);
            let whole_end = (end - end % SECTOR).max(whole_start);
            for edge in [offset..whole_start, whole_end..end] {
                self.write(state, &vec![0; in_memory(edge.end - edge.start)], edge.start)?;
            }
            if whole_start < whole_end {
                state.zero(&covering(whole_start, whole_end - whole_start));
            }
            Ok(())
        })
    }

    /// Makes the top the stack's highest layer, starts an empty top, and returns the new stack.
    /// Nothing is copied. A top that maps nothing is left alone, and gives `None`.
    ///
    /// `publish` gets the finished file, and returns the way to read it from now on. If it or
    /// anything before it fails, the disk is as it was.
    pub fn seal<S: ReadAt + 'static, E>(
        &self,
        identity: Identity,
        publish: impl FnOnce(&F) -> Result<S, E>,
    ) -> Result<Option<Stack>, SealError<E>> {
        let mut state = self.state.write();
        if state.top.is_empty() {
            return Ok(None);
        }
        let end = covering(0, self.size).end;
        let file = state.top.file_or(&self.create_file).map_err(SealError::Index)?;
        let extents = state.top.finish(&identity, end).map_err(SealError::Index)?;
        let source = Box::new(publish(file).map_err(SealError::Publish)?);
        let stack = state.stack.with(Arc::new(Layer { source, size: end.offset(), extents }));
        *state = State { stack: stack.clone(), top: Top::new() };
        Ok(Some(stack))
    }

    /// Calls `visit` with the top's file, if it has one.
    pub fn with_top_file(&self, visit: impl FnOnce(&F)) {
        self.state.read().top.file().map(visit);
    }

    fn locked(
        &self,
        offset: u64,
        length: u64,
        access: Access,
        operation: impl FnOnce(&State<F>) -> io::Result<()>,
    ) -> io::Result<()> {
        check_bounds(offset, length, self.size)?;
        if length == 0 {
            return Ok(());
        }
        let state = self.state.read();
        let _range = self.ranges.lock(&covering(offset, length), access);
        operation(&state)
    }

    fn write(&self, state: &State<F>, bytes: &[u8], offset: u64) -> io::Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        let sectors = covering(offset, bytes.len() as u64);
        let (start, end) = (sectors.start.offset(), sectors.end.offset());
        if end - start == bytes.len() as u64 {
            return self.write_sectors(state, &[(sectors.start, bytes)]);
        }
        let mut whole = vec![0; in_memory(end - start)];
        let (before, rest) = whole.split_at_mut(in_memory(offset - start));
        let (middle, after) = rest.split_at_mut(bytes.len());
        state.read(before, start)?;
        middle.copy_from_slice(bytes);
        state.read(after, offset + bytes.len() as u64)?;
        self.write_sectors(state, &[(sectors.start, &whole)])
    }

    fn write_sectors(&self, state: &State<F>, spans: &[(Sector, &[u8])]) -> io::Result<()> {
        if spans.is_empty() {
            return Ok(());
        }
        state.top.file_or(&self.create_file)?;
        state.top.write(spans)
    }
}

impl<F: Borrow<File>> State<F> {
    fn read(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        if buffer.is_empty() {
            return Ok(());
        }
        read_below(&self.stack, &self.read_top(buffer, offset)?, buffer, offset)
    }

    /// Fills the parts of `buffer` that the top maps, and says which those are.
    fn read_top(&self, buffer: &mut [u8], offset: u64) -> io::Result<Vec<Extent>> {
        let extents = self.top.extents(&covering(offset, buffer.len() as u64));
        for extent in &extents {
            let (part, skip) = overlap(&extent.range(), offset, buffer.len());
            match extent.data {
                Some(at) => self.top.read(&mut buffer[part], at.offset() + skip)?,
                None => buffer[part].fill(0),
            }
        }
        Ok(extents)
    }

    /// A zeroed entry is needed only where there is data below to hide.
    fn zero(&self, range: &Range<Sector>) {
        self.top.zero(range, self.stack.data_within(range));
    }
}

/// Fills the parts of `buffer` that are outside the extents of the `top`.
fn read_below(stack: &Stack, top: &[Extent], buffer: &mut [u8], offset: u64) -> io::Result<()> {
    for gap in gaps(&covering(offset, buffer.len() as u64), top) {
        let (part, skip) = overlap(&gap, offset, buffer.len());
        stack.read_at(&mut buffer[part], gap.start.offset() + skip)?;
    }
    Ok(())
}

impl<F> fmt::Debug for Disk<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Disk").field("size", &self.size).finish_non_exhaustive()
    }
}
