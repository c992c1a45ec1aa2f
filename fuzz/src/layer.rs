//! A layer in any of its wrappers: it is refused, or its index is sound and its reads end.
#![no_main]

use std::io::{Cursor, Write};
use std::sync::Arc;

use aenv_fuzz::{seed, with_tar_checksums};
use aenv_layers::{Codec, Identity, Layer, LsmtWriter, Sector, Stack, ZFileWriter, export_layer};

/// The byte of a ZFile's header and trailer, and the bit in it, that say that they have CRCs.
const FLAGS: usize = 32;
const HAS_CRCS: u8 = 1 << 4;

libfuzzer_sys::fuzz_target!(init: seed("layer", seeds()), |input: &[u8]| {
    let Ok(layer) = Layer::open(with_tar_checksums(input)) else { return };
    assert!(layer.extents().iter().all(|extent| extent.start < extent.end));
    assert!(layer.extents().is_sorted_by(|below, above| below.end <= above.start));
    let layer = Arc::new(layer);
    let stack = Stack::default().with(Arc::clone(&layer)).with(Arc::clone(&layer));
    for extent in layer.extents().iter().take(16) {
        for edge in [extent.start, extent.end] {
            let _ = stack.read_at(&mut [0; 5000], edge.offset().saturating_sub(700));
        }
    }
});

fn seeds() -> Vec<Vec<u8>> {
    let identity = || Identity::new("00000000-0000-4000-a000-000000000001", None).unwrap();
    let mut writer = LsmtWriter::new(Vec::new(), identity(), 1 << 30).unwrap();
    writer.data(Sector(0), &[1; 1024]).unwrap();
    writer.zero(Sector(8)..Sector(40_000)).unwrap();
    writer.data(Sector(50_000), &b"aenv".repeat(128)).unwrap();
    let bare = writer.finish().unwrap();

    let mut seeds = vec![bare.clone()];
    for codec in [Codec::Lz4, Codec::Zstd] {
        let mut exported = Cursor::new(Vec::new());
        export_layer(&Layer::open(bare.clone()).unwrap(), identity(), codec, &mut exported).unwrap();
        let mut writer = ZFileWriter::new(Cursor::new(Vec::new()), codec).unwrap();
        writer.write_all(&bare).unwrap();
        let zfile = writer.finish().unwrap().into_inner();
        // The older flavour, whose header and table can be changed without a CRC noticing.
        let mut unchecked = zfile.clone();
        for start in [0, zfile.len() - 512] {
            unchecked[start + FLAGS] &= !HAS_CRCS;
        }
        seeds.extend([exported.into_inner(), zfile, unchecked]);
    }
    assert!(seeds.iter().all(|seed| Layer::open(seed.clone()).is_ok()));
    seeds
}
