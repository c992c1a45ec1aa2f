//! The bytes that are written, and the bytes that are refused.

use std::io::{Cursor, Read, Write};
use std::sync::{Arc, LazyLock};

use aenv_layers::{
    Codec, Descriptor, ExportError, FormatError, Layer, LsmtWriter, ReadAt, Sector, Stack, ZFile,
    ZFileWriter, export_layer,
};
use proptest::prelude::*;

use crate::{UUID, identity, noise, read, seeded, stack};

const SIZE: u64 = 1 << 30;
/// Where the index of [`lsmt`] is.
const INDEX: usize = 4096 + 5120;

/// Data in sectors 8 to 18, then zeros over more sectors than one entry holds.
fn lsmt() -> Vec<u8> {
    let mut writer = LsmtWriter::new(Vec::new(), identity(), SIZE).unwrap();
    writer.data(Sector(8), &noise(1, 5120)).unwrap();
    writer.zero(Sector(100)..Sector(20_100)).unwrap();
    writer.finish().unwrap()
}

fn zfile(plain: &[u8], codec: Codec) -> Vec<u8> {
    let mut writer = ZFileWriter::new(Cursor::new(Vec::new()), codec).unwrap();
    writer.write_all(plain).unwrap();
    writer.finish().unwrap().into_inner()
}

/// As written before the ends had CRCs: rubbish in every field that was not yet in use.
fn old_zfile(plain: &[u8], codec: Codec) -> Vec<u8> {
    let mut blob = zfile(plain, codec);
    let trailer = blob.len() - 512;
    for (end, flags) in [(0, 0x43), (trailer, 0x46)] {
        for unused in [28..40, 64..72, 79..84, 89..512] {
            blob[end..][unused].fill(0xA5);
        }
        blob[end + 32] = flags;
    }
    blob[40..64].fill(0xA5);
    blob
}

fn exported(codec: Codec) -> Vec<u8> {
    let mut out = Cursor::new(Vec::new());
    export_layer(&Layer::open(lsmt()).unwrap(), identity(), codec, &mut out).unwrap();
    out.into_inner()
}

fn plain_tar(member: &[u8]) -> Vec<u8> {
    let (mut tar, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_ustar());
    header.set_size(member.len() as u64);
    tar.append_data(&mut header, "overlaybd.commit", member).unwrap();
    tar.into_inner().unwrap()
}

static EVERY_FORM: LazyLock<Vec<Vec<u8>>> = LazyLock::new(|| {
    let wrapped = |codec| [zfile(&lsmt(), codec), old_zfile(&lsmt(), codec), exported(codec)];
    [&[lsmt(), plain_tar(&lsmt())][..], &wrapped(Codec::Lz4), &wrapped(Codec::Zstd)].concat()
});

fn number(bytes: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(bytes[at..at + 8].try_into().unwrap())
}

fn entry(offset: u64, length: u64, mapped: u64, zeroed: bool) -> [u8; 16] {
    let high = mapped | u64::from(zeroed) << 55;
    (u128::from(offset | length << 50) | u128::from(high) << 64).to_le_bytes()
}

fn refusal(mut blob: Vec<u8>, at: usize, bytes: &[u8]) -> String {
    blob[at..at + bytes.len()].copy_from_slice(bytes);
    Layer::open(blob).unwrap_err().to_string()
}

#[test]
fn every_wrapping_reads_the_same() {
    for blob in EVERY_FORM.iter() {
        let stack = stack(std::slice::from_ref(blob));
        assert_eq!(stack.size(), SIZE);
        assert!(read(&stack, 4095, 5122) == [&[0], &noise(1, 5120)[..], &[0]].concat());
    }
}

#[test]
fn an_export_follows_overlaybds_rules_for_writers() {
    let blob = exported(Codec::Lz4);
    let mut archive = tar::Archive::new(&blob[..]);
    let mut members = archive.entries().unwrap().map(Result::unwrap);
    let mut member = members.next().unwrap();
    assert_eq!(&*member.path_bytes(), b"overlaybd.commit");
    assert_eq!(member.raw_file_position(), 1536);
    let mut zfile = Vec::new();
    member.read_to_end(&mut zfile).unwrap();
    assert!(members.next().is_none());

    assert_eq!((number(&zfile, 32), number(&zfile, zfile.len() - 512 + 32)), (0x1B, 0x16));
    assert_eq!(zfile[72..89], [0, 16, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1]);

    let zfile = ZFile::open(Box::new(zfile)).unwrap();
    let mut lsmt = vec![0; zfile.size() as usize];
    zfile.read_exact_at(&mut lsmt, 0).unwrap();
    let (header, trailer) = (&lsmt[..4096], &lsmt[lsmt.len() - 4096..]);
    assert_eq!((number(header, 24), number(trailer, 24)), (390 | 7 << 32, 390 | 6 << 32));
    assert_eq!((number(header, 32), number(header, 40)), (0, 0));
    assert_eq!((number(trailer, 32), number(trailer, 40)), (INDEX as u64, 256));
    assert_eq!(header[48..], trailer[48..]);
    let names = format!("{UUID}\x0000000000-0000-0000-0000-000000000000\0\0\0\x01\x01");
    assert_eq!(&header[56..134], names.as_bytes());
    let entries = [
        entry(8, 10, 8, false),
        entry(100, 16_383, 8, true),
        entry(16_483, 3617, 8, true),
        entry((1 << 50) - 1, 0, 0, false),
    ];
    assert_eq!(lsmt[INDEX..INDEX + 64], entries.concat());
}

#[test]
fn a_layer_with_more_entries_than_overlaybd_reads_is_not_exported() {
    let mut writer = LsmtWriter::new(Vec::new(), identity(), 1 << 44).unwrap();
    writer.zero(Sector(0)..Sector(16_383 * 1_000_000)).unwrap();
    let layer = Layer::open(writer.finish().unwrap()).unwrap();
    let refused = export_layer(&layer, identity(), Codec::Lz4, &mut Cursor::new(Vec::new()));
    assert!(matches!(refused, Err(ExportError::TooManyEntries(1_000_192))));
}

#[test]
fn a_descriptor_catches_any_other_blob() {
    let descriptor = Descriptor::of(&b"abc".to_vec()).unwrap();
    assert!(descriptor.digest.starts_with("sha256:ba7816bf8f01cfea"));
    assert_eq!(descriptor.annotations()["containerd.io/snapshot/overlaybd/blob-size"], "3");
    descriptor.verify(&b"abc".to_vec()).unwrap();
    assert!(matches!(descriptor.verify(&b"ab".to_vec()), Err(FormatError::Size { .. })));
    assert!(matches!(descriptor.verify(&b"abd".to_vec()), Err(FormatError::Digest { .. })));
}

#[test]
fn each_fault_of_an_lsmt_is_named() {
    let trailer = lsmt().len() - 4096;
    let faults: [(usize, &[u8], &str); 11] = [
        (0, b"X", "does not start with a header"),
        (trailer, b"X", "does not end with a trailer"),
        (trailer + 28, &[2], "sealed data file"),
        (trailer + 32, &[0; 8], "index is not between"),
        (trailer + 40, &[0xFF; 8], "index is not between"),
        (trailer + 48, &[0xFF; 8], "over 64 TiB"),
        (INDEX, &entry(8, 0, 8, false), "entry 0 is empty"),
        (INDEX, &entry(95, 10, 8, false), "entry 1 is out of order"),
        (INDEX, &entry(SIZE / 512, 1, 8, false), "entry 0 passes the end"),
        (INDEX, &entry(8, 10, 7, false), "entry 0 points outside"),
        (INDEX, &entry(8, 10, 9, false), "entry 0 points outside"),
    ];
    for (at, bytes, expected) in faults {
        let error = refusal(lsmt(), at, bytes);
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn each_fault_of_a_zfile_is_named() {
    let (new, old) = (zfile(&lsmt(), Codec::Lz4), old_zfile(&lsmt(), Codec::Lz4));
    let (trailer, table) = (new.len() - 512, number(&new, 40) as usize);
    let faults: [(&[u8], usize, &[u8], &str); 13] = [
        (&new, 100, &[1], "trailer fails its CRC"),
        (&new, trailer + 100, &[1], "trailer fails its CRC"),
        (&new, table + 3, &[1], "table fails its CRC"),
        (&old, trailer + 32, &[2], "sealed trailer"),
        (&old, trailer + 32, &[0x26], "compressed jump tables"),
        (&old, trailer + 48, &[0xFF; 8], "end before the trailer"),
        (&old, trailer + 56, &[0xFF; 8], "does not match the length"),
        (&old, trailer + 72, &[1], "power of two"),
        (&old, trailer + 76, &[0], "neither LZ4 nor zstd"),
        (&old, trailer + 84, &[1], "dictionaries"),
        (&old, table, &[4, 0], "impossible length"),
        (&old, table + 2, &[1], "impossible length"),
        (&old, table, &[5, 0], "do not end at the jump table"),
    ];
    for (blob, at, bytes, expected) in faults {
        let error = refusal(blob.to_vec(), at, bytes);
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_tar_member_must_fit_its_blob() {
    let error = Layer::open(exported(Codec::Lz4)[..2048].to_vec()).unwrap_err();
    assert!(error.to_string().contains("longer than the blob"), "{error}");
}

/// Where a fault is likeliest to matter: in the ends' fields and the index, but also anywhere.
fn place(length: usize, (region, at): (u8, usize)) -> usize {
    let start = [0, 512, 1024, 1536, INDEX, length - 4096, length - 512, length - 600, at];
    (start[usize::from(region)] % length + at % 160) % length
}

proptest! {
    #![proptest_config(seeded(4000))]

    #[test]
    fn damage_never_panics_and_under_crcs_never_changes_a_byte(
        form in 0..EVERY_FORM.len(),
        changes in prop::collection::vec(((0..9u8, 0..1usize << 16), any::<u8>()), 1..4),
        cut in prop::option::weighted(0.1, any::<prop::sample::Index>()),
    ) {
        let mut blob = EVERY_FORM[form].clone();
        let has_all_crcs = [2, 4, 5, 7].contains(&form);
        for (at, byte) in changes {
            let at = place(blob.len(), at);
            blob[at] = byte;
        }
        blob.truncate(cut.map_or(blob.len(), |cut| cut.index(blob.len())));
        let mut bytes = vec![0; 5120];
        if let Ok(layer) = Layer::open(blob)
            && Stack::default().with(Arc::new(layer)).read_at(&mut bytes, 4096).is_ok()
        {
            prop_assert!(!has_all_crcs || bytes == noise(1, 5120));
        }
    }
}
