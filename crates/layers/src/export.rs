//! Copying layers into one: a bare LSMT, or for other overlaybd programs one in a ZFile in a tar.

use std::io::{self, Seek, Write};
use std::ops::Range;

use crate::lsmt::{FIRST_DATA, stored_entries};
use crate::sector::in_memory;
use crate::{
    Codec, ExportError, Extent, Identity, Layer, LsmtWriter, SECTOR, Sector, Stack, ZFileWriter,
    tarball,
};

const MAX_ENTRIES: u64 = 1_000_000;
const CHUNK_SECTORS: u64 = 2048;

/// One layer that reads as the layers of a stack do.
#[derive(Debug)]
pub struct Merged<'a> {
    stack: &'a Stack,
    size: u64,
    /// Of an extent's `data`, only its presence counts: the stack finds the bytes.
    extents: Vec<Extent>,
}

impl<'a> Merged<'a> {
    /// Zeroed extents are kept unless it is the `bottom`, where they have nothing to hide. The disk
    /// has the stack's size, or `size` bytes if that is more.
    pub fn new(stack: &'a Stack, bottom: bool, size: u64) -> Self {
        let data = Some(FIRST_DATA);
        let with_data = |Range { start, end }| Extent { start, end, data };
        let mut extents: Vec<_> = stack.data().map(with_data).collect();
        if !bottom {
            extents.extend(zeroed(stack));
            extents.sort_unstable_by_key(|extent| extent.start);
        }
        let end = extents.last().map_or(0, |last| last.end.offset());
        Self { stack, size: stack.size().max(size).max(end), extents }
    }

    /// Writes a bare LSMT.
    pub fn write(&self, identity: Identity, out: impl Write) -> Result<(), ExportError> {
        let read = |buffer: &mut [u8], sector: Sector| self.stack.read_at(buffer, sector.offset());
        write_lsmt(self.size, &self.extents, read, identity, out).map(drop)
    }

    /// Writes a blob for other overlaybd programs.
    pub fn export(
        &self,
        identity: Identity,
        codec: Codec,
        out: &mut (impl Write + Seek),
    ) -> Result<(), ExportError> {
        let read = |buffer: &mut [u8], sector: Sector| self.stack.read_at(buffer, sector.offset());
        export(self.size, &self.extents, read, identity, codec, out)
    }
}

/// The extents that some layer maps and that read as zeros.
fn zeroed(stack: &Stack) -> Vec<Extent> {
    let all = stack.layers().iter().flat_map(|layer| layer.extents());
    let mut all: Vec<_> = all.filter(|extent| extent.data.is_none()).map(Extent::range).collect();
    all.sort_unstable_by_key(|range| range.start);
    let (mut zeroed, mut done) = (Vec::new(), Sector(0));
    let mut add = |start, end| {
        if start < end {
            Extent { start, end, data: None }.append_to(&mut zeroed);
        }
    };
    for range in all {
        done = done.max(range.start);
        if done < range.end {
            for span in stack.spans_in(&(done..range.end)) {
                add(done, span.start);
                done = span.end;
            }
            add(done, range.end);
            done = done.max(range.end);
        }
    }
    zeroed
}

/// Writes one layer, zeroed entries included, to stand on the same layers as it does.
pub fn export_layer(
    layer: &Layer,
    identity: Identity,
    codec: Codec,
    out: &mut (impl Write + Seek),
) -> Result<(), ExportError> {
    let read = |buffer: &mut [u8], sector: Sector| {
        let extent = layer.extents[layer.extents.partition_point(|extent| extent.end <= sector)];
        let at = extent.data.expect("only extents with data are read") + (sector - extent.start);
        layer.source.read_exact_at(buffer, at.offset())
    };
    export(layer.size, &layer.extents, read, identity, codec, out)
}

/// Of an extent's `data`, only its presence counts: `read` finds the bytes.
fn export(
    size: u64,
    extents: &[Extent],
    read: impl Fn(&mut [u8], Sector) -> io::Result<()>,
    identity: Identity,
    codec: Codec,
    out: &mut (impl Write + Seek),
) -> Result<(), ExportError> {
    let entries = stored_entries(&packed(extents));
    if entries > MAX_ENTRIES {
        return Err(ExportError::TooManyEntries(entries));
    }
    tarball::wrap(out, |out| {
        write_lsmt(size, extents, read, identity, ZFileWriter::new(out, codec)?)?.finish()?;
        Ok(())
    })
}

fn write_lsmt<W: Write>(
    size: u64,
    extents: &[Extent],
    read: impl Fn(&mut [u8], Sector) -> io::Result<()>,
    identity: Identity,
    out: W,
) -> Result<W, ExportError> {
    let mut lsmt = LsmtWriter::new(out, identity, size)?;
    let mut buffer = vec![0; in_memory(CHUNK_SECTORS * SECTOR)];
    for extent in extents {
        if extent.data.is_none() {
            lsmt.zero(extent.range())?;
            continue;
        }
        for start in (extent.start.0..extent.end.0).step_by(in_memory(CHUNK_SECTORS)) {
            let start = Sector(start);
            let chunk = &mut buffer[..in_memory(CHUNK_SECTORS.min(extent.end - start) * SECTOR)];
            read(chunk, start).map_err(ExportError::Read)?;
            lsmt.data(start, chunk)?;
        }
    }
    Ok(lsmt.finish()?)
}

/// The extents as they are once their data is stored in order, which joins neighbours.
fn packed(extents: &[Extent]) -> Vec<Extent> {
    let (mut packed, mut next) = (Vec::new(), FIRST_DATA);
    for extent in extents {
        Extent { data: extent.data.map(|_| next), ..*extent }.append_to(&mut packed);
        next = next + extent.data.map_or(0, |_| extent.end - extent.start);
    }
    packed
}
