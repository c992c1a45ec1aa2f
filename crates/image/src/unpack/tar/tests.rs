use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;

type Contents = Vec<(Vec<u8>, Vec<(Vec<u8>, Vec<u8>)>, Vec<u8>)>;

fn write(files: &[(String, Vec<u8>, Vec<u8>)]) -> Vec<u8> {
    let mut builder = ::tar::Builder::new(Vec::new());
    for (path, attribute, data) in files {
        builder.append_pax_extensions([("SCHILY.xattr.user.a", &attribute[..])]).unwrap();
        let mut header = ::tar::Header::new_gnu();
        header.set_size(data.len() as u64);
        builder.append_data(&mut header, path, &data[..]).unwrap();
    }
    builder.into_inner().unwrap()
}

fn read(input: impl BufRead) -> io::Result<Contents> {
    let (mut reader, mut contents) = (Reader::new(input), Vec::new());
    while let Some(entry) = reader.next_entry()? {
        let mut data = Vec::new();
        reader.copy(reader.unread, |bytes| io::Write::write_all(&mut data, bytes))?;
        contents.push((entry.path, entry.xattrs, data));
    }
    Ok(contents)
}

fn files() -> impl Strategy<Value = Vec<(String, Vec<u8>, Vec<u8>)>> {
    let bytes = |len| prop::collection::vec(prop::sample::select(&b"\n\0= 7\xff"[..]), len);
    prop::collection::vec(("[a-z]{1,140}", bytes(1..120), bytes(0..1100)), 1..4)
}

proptest! {
    #![proptest_config(Config {
        cases: 64,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn what_another_library_writes_is_read_back_in_pieces_of_any_size(
        files in files(),
        piece in 1..700usize,
    ) {
        let read = read(io::BufReader::with_capacity(piece, &write(&files)[..])).unwrap();
        let expected = files.into_iter().map(|(path, attribute, data)| {
            (path.into_bytes(), vec![(b"user.a".to_vec(), attribute)], data)
        });
        prop_assert_eq!(read, expected.collect::<Contents>());
    }

    #[test]
    fn a_cut_archive_is_refused_or_ends_between_files(files in files(), cut: prop::sample::Index) {
        let archive = write(&files);
        if let Ok(part) = read(&archive[..cut.index(archive.len())]) {
            prop_assert!(read(&archive[..]).unwrap().starts_with(&part));
        }
    }

    #[test]
    fn any_header_with_a_right_checksum_yields_no_more_than_the_archive_holds(
        files in files(),
        kind in prop::sample::select(&b"0123SxLK"[..]),
        edits in prop::collection::vec((0..BLOCK, any::<u8>()), 0..12),
    ) {
        let mut archive = write(&files);
        let mut header = ::tar::Header::from_byte_slice(&archive[..BLOCK]).clone();
        for (at, byte) in edits.into_iter().chain([(TYPE, kind)]) {
            header.as_mut_bytes()[at] = byte;
        }
        header.set_cksum();
        archive[..BLOCK].copy_from_slice(header.as_bytes());
        let contents = read(&archive[..]).unwrap_or_default();
        prop_assert!(contents.iter().map(|file| file.2.len()).sum::<usize>() < archive.len());
    }
}
