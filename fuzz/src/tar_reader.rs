//! The tar of an OCI layer: it is refused, or its files hold no more than the archive does.
#![no_main]
#![allow(dead_code, reason = "only the readers of the included files are used")]

#[path = "../../crates/image/src/unpack/sparse.rs"]
mod sparse;
#[path = "../../crates/image/src/unpack/tar.rs"]
mod tar;

use std::io::{self, BufReader};

use ::tar::{Builder, EntryType, Header};
use aenv_fuzz::{seed, with_tar_checksums};

libfuzzer_sys::fuzz_target!(init: seed("tar", seeds()), |input: &[u8]| {
    let _ = read(input);
    let _ = read(&with_tar_checksums(input));
});

fn invalid(reason: &str) -> io::Error {
    io::Error::other(reason)
}

fn read(archive: &[u8]) -> io::Result<()> {
    let mut reader = tar::Reader::new(BufReader::with_capacity(700, archive));
    let mut copied = 0;
    while let Some(entry) = reader.next_entry()? {
        assert!((0..1_000_000_000).contains(&entry.mtime.tv_nsec));
        let tar::Kind::File { size, segments } = entry.kind else { continue };
        for segment in segments {
            assert!(segment.offset + segment.len <= size);
            reader.copy(segment.len, |bytes| {
                copied += bytes.len();
                Ok(())
            })?;
        }
    }
    assert!(copied <= archive.len());
    reader.drain()
}

fn archive(mut header: Header, kind: EntryType, records: &[(&str, &str)], data: &[u8]) -> Vec<u8> {
    let mut builder = Builder::new(Vec::new());
    builder.append_pax_extensions(records.iter().map(|(key, value)| (*key, value.as_bytes()))).unwrap();
    header.set_entry_type(kind);
    header.set_size(data.len() as u64);
    let path = "directory/".repeat(12) + "name";
    match kind {
        EntryType::Link | EntryType::Symlink => builder.append_link(&mut header, &path, &path),
        _ => builder.append_data(&mut header, path, data),
    }
    .unwrap();
    builder.into_inner().unwrap()
}

fn seeds() -> Vec<Vec<u8>> {
    let file = |records: &[_], data: &[u8]| archive(Header::new_ustar(), EntryType::Regular, records, data);
    let size = ("GNU.sparse.size", "100");
    let mut leading_map = b"1\n10\n4\n".to_vec();
    leading_map.resize(516, 0);
    let mut gnu = Header::new_gnu();
    let fields = gnu.as_gnu_mut().unwrap();
    fields.set_real_size(100);
    fields.sparse[0].set_offset(10);
    fields.sparse[0].set_length(4);

    let mut seeds = vec![
        file(&[("mtime", "-1.5"), ("uid", "70000"), ("SCHILY.xattr.user.a", "a\nb")], b"data"),
        file(&[size, ("GNU.sparse.map", "10,1,50,3")], b"data"),
        file(&[size, ("GNU.sparse.offset", "10"), ("GNU.sparse.numbytes", "4")], b"data"),
        file(&[("GNU.sparse.major", "1"), ("GNU.sparse.realsize", "100")], &leading_map),
        archive(gnu, EntryType::GNUSparse, &[], b"data"),
    ];
    let others = [EntryType::Directory, EntryType::Link, EntryType::Symlink, EntryType::Char];
    seeds.extend(others.map(|kind| archive(Header::new_gnu(), kind, &[], b"")));
    assert!(seeds.iter().all(|seed| read(seed).is_ok()));
    seeds
}
