//! The writable top: an LSMT file that lacks only its header, index and trailer.
//!
//! The caller keeps overlapping operations apart. The lock here guards only the bookkeeping, and
//! is not held while data moves.

mod map;
mod space;

use std::borrow::Borrow;
use std::fs::File;
use std::io::{self, IoSlice};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;

use parking_lot::Mutex;
use rustix::fs::FallocateFlags;

use self::map::ExtentMap;
use self::space::Space;
use crate::sector::{PAGE_SECTORS, overlap};
use crate::{Extent, FileSector, Identity, SECTOR, Sector, lsmt};

/// Linux's limit on the buffers of one vectored write.
const IOV_MAX: usize = 1024;

#[derive(Debug, Default)]
struct Layout {
    map: ExtentMap,
    space: Space,
}

#[derive(Debug)]
pub(crate) struct Top<F> {
    /// Made by the first write, or by a seal that has only zeros.
    file: OnceLock<F>,
    layout: Mutex<Layout>,
}

impl<F: Borrow<File>> Top<F> {
    pub(crate) fn new() -> Self {
        Self { file: OnceLock::new(), layout: Mutex::default() }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.layout.lock().map.is_empty()
    }

    pub(crate) fn file(&self) -> Option<&F> {
        self.file.get()
    }

    pub(crate) fn file_or(&self, create: impl FnOnce() -> io::Result<F>) -> io::Result<&F> {
        if let Some(file) = self.file.get() {
            return Ok(file);
        }
        // The loser of a race drops its file unused.
        let file = create()?;
        Ok(self.file.get_or_init(|| file))
    }

    fn data_file(&self) -> &File {
        self.file.get().expect("a top is given its file before any data").borrow()
    }

    /// What the top maps of `range`.
    pub(crate) fn extents(&self, range: &Range<Sector>) -> Vec<Extent> {
        self.layout.lock().map.within(range)
    }

    pub(crate) fn read(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.data_file().read_exact_at(buffer, offset)
    }

    /// Writes spans of whole sectors that do not overlap. The top must have its file.
    pub(crate) fn write(&self, spans: &[(Sector, &[u8])]) -> io::Result<()> {
        let (mut added, mut fresh, mut in_place) = (Vec::new(), Vec::new(), Vec::new());
        let mut layout = self.layout.lock();
        for &(start, bytes) in spans {
            let part =
                |range: &Range<Sector>| &bytes[overlap(range, start.offset(), bytes.len()).0];
            let range = start..start + bytes.len() as u64 / SECTOR;
            let mut stored = layout.map.within(&range);
            stored.retain(|extent| extent.data.is_some());
            in_place.extend(stored.iter().filter_map(|e| Some((e.data?, part(&e.range())))));
            for gap in gaps(&range, &stored) {
                let at = layout.space.allocate(&gap);
                fresh.push((at, part(&gap)));
                added.push(Extent { start: gap.start, end: gap.end, data: Some(at) });
            }
        }
        drop(layout);

        // New space goes first, so that a full disk fails the write before it changes anything.
        let file = self.data_file();
        let written = write_pieces(file, &fresh).and_then(|()| write_pieces(file, &in_place));
        if let Err(error) = written {
            self.free(&added);
            return Err(error);
        }
        let mut layout = self.layout.lock();
        added.into_iter().for_each(|extent| layout.map.insert(extent));
        Ok(())
    }

    /// Drops what the top has in `range`, and maps the part `hide` of it as zeros.
    pub(crate) fn zero(&self, range: &Range<Sector>, hide: Option<Range<Sector>>) {
        let mut layout = self.layout.lock();
        let removed = layout.map.remove(range);
        if let Some(Range { start, end }) = hide {
            layout.map.insert(Extent { start, end, data: None });
        }
        drop(layout);
        self.free(&removed);
    }

    /// Gives back the space of extents that are not in the map.
    fn free(&self, extents: &[Extent]) {
        for extent in extents {
            let Some(at) = extent.data else { continue };
            let length = extent.end - extent.start;
            // The hole is punched before anyone can reuse it. Failing to costs only space.
            let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = rustix::fs::fallocate(self.data_file(), flags, at.offset(), length * SECTOR);
            self.layout.lock().space.free(at, length);
        }
    }

    /// Makes the file a valid layer and returns its extents. This touches only free space, so the
    /// top can go on being written, and be finished again.
    pub(crate) fn finish(&self, identity: &Identity, end: Sector) -> io::Result<Vec<Extent>> {
        let layout = self.layout.lock();
        let extents = layout.map.to_vec();
        let index = FileSector(layout.space.end().0.next_multiple_of(PAGE_SECTORS));
        let tail = lsmt::index_and_trailer(identity, end, &extents, index);
        let file = self.data_file();
        file.write_all_at(&lsmt::header(identity, end), 0)?;
        file.write_all_at(&tail, index.offset())?;
        // Discards and earlier attempts can leave the file longer, and the trailer must be last.
        let length = index.offset() + tail.len() as u64;
        if file.metadata()?.len() > length {
            file.set_len(length)?;
        }
        Ok(extents)
    }
}

/// The parts of `range` outside `extents`, which are ascending and within it.
pub(crate) fn gaps(
    range: &Range<Sector>,
    extents: &[Extent],
) -> impl Iterator<Item = Range<Sector>> {
    let starts = [range.start].into_iter().chain(extents.iter().map(|extent| extent.end));
    let ends = extents.iter().map(|extent| extent.start).chain([range.end]);
    starts.zip(ends).map(|(start, end)| start..end).filter(|gap| !gap.is_empty())
}

/// Pieces that are neighbours in the file go in one system call.
fn write_pieces(file: &File, pieces: &[(FileSector, &[u8])]) -> io::Result<()> {
    let neighbours = pieces.chunk_by(|a, b| a.0 + a.1.len() as u64 / SECTOR == b.0);
    for group in neighbours.flat_map(|group| group.chunks(IOV_MAX)) {
        let mut slices: Vec<_> = group.iter().map(|(_, bytes)| IoSlice::new(bytes)).collect();
        let (mut rest, mut offset) = (&mut slices[..], group[0].0.offset());
        while !rest.is_empty() {
            let written = rustix::io::retry_on_intr(|| rustix::io::pwritev(file, rest, offset))?;
            if written == 0 {
                return Err(io::ErrorKind::WriteZero.into());
            }
            IoSlice::advance_slices(&mut rest, written);
            offset += written as u64;
        }
    }
    Ok(())
}
