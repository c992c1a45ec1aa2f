//! Blobs for other overlaybd programs: an LSMT in a ZFile in a tar.

use std::io::{self, Seek, Write};

use crate::lsmt::{FIRST_DATA, stored_entries};
use crate::sector::in_memory;
use crate::{
    Codec, ExportError, Extent, Identity, Layer, LsmtWriter, SECTOR, Sector, Stack, ZFileWriter,
    tarball,
};

const MAX_ENTRIES: u64 = 1_000_000;
const CHUNK_SECTORS: u64 = 2048;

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

/// Writes a whole stack as one bottom layer.
pub fn export_stack(
    stack: &Stack,
    identity: Identity,
    codec: Codec,
    out: &mut (impl Write + Seek),
) -> Result<(), ExportError> {
    let disk = Sector(0)..Sector(stack.size() / SECTOR);
    let extent = |start, end| Extent { start, end, data: Some(FIRST_DATA) }.clip(&disk);
    let extents: Vec<_> = stack.runs_in(&disk).iter().map(|r| extent(r.start, r.end)).collect();
    let read = |buffer: &mut [u8], sector: Sector| stack.read_at(buffer, sector.offset());
    export(stack.size(), &extents, read, identity, codec, out)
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
        let mut lsmt = LsmtWriter::new(ZFileWriter::new(out, codec)?, identity, size)?;
        let mut buffer = vec![0; in_memory(CHUNK_SECTORS * SECTOR)];
        for extent in extents {
            if extent.data.is_none() {
                lsmt.zero(extent.range())?;
                continue;
            }
            for start in (extent.start.0..extent.end.0).step_by(in_memory(CHUNK_SECTORS)) {
                let start = Sector(start);
                let chunk =
                    &mut buffer[..in_memory(CHUNK_SECTORS.min(extent.end - start) * SECTOR)];
                read(chunk, start).map_err(ExportError::Read)?;
                lsmt.data(start, chunk)?;
            }
        }
        lsmt.finish()?.finish()?;
        Ok(())
    })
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
