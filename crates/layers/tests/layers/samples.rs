//! Blobs that overlaybd's own tools wrote. `docs/internals/testing.md` says where to get them.

use std::io::Read;
use std::os::unix::fs::FileExt;
use std::process::Command;

use aenv_layers::{Descriptor, ReadAt, Stack, ZFile, is_zero};
use tempfile::NamedTempFile;

use crate::{read, stack};

const DISK_SIZE: u64 = 68_719_476_736;

fn sample(variable: &str) -> Vec<u8> {
    let path = std::env::var_os(variable).unwrap_or_else(|| panic!("{variable} is not set"));
    std::fs::read(path).unwrap()
}

fn sha256(bytes: &[u8]) -> String {
    Descriptor::of(&bytes.to_vec()).unwrap().digest.replace("sha256:", "")
}

/// Read from the fields themselves, apart from the code that interprets them.
#[derive(Debug, PartialEq)]
struct Facts {
    blocks: u64,
    table_offset: u64,
    lsmt_bytes: u64,
    index_offset: u64,
    /// Stored, real and zeroed.
    entries: [usize; 3],
    /// Offset, length and mapped offset.
    first_entry: [u64; 3],
}

fn facts(blob: &[u8]) -> Facts {
    let number = |bytes: &[u8], at: usize| u64::from_le_bytes(bytes[at..][..8].try_into().unwrap());
    let lsmt = ZFile::open(Box::new(blob.to_vec())).unwrap();
    let part = |offset, length| {
        let mut bytes = vec![0; length];
        lsmt.read_exact_at(&mut bytes, offset).unwrap();
        bytes
    };
    let trailer = part(lsmt.size() - 4096, 4096);
    let index = part(number(&trailer, 32), number(&trailer, 40) as usize * 16);
    let real = || index.chunks(16).filter(|entry| number(entry, 0) != (1 << 50) - 1);
    let zeroed = real().filter(|entry| entry[14] & 0x80 != 0);
    let (low, high) = (number(&index, 0), number(&index, 8));
    Facts {
        blocks: number(blob, blob.len() - 512 + 48),
        table_offset: number(blob, blob.len() - 512 + 40),
        lsmt_bytes: lsmt.size(),
        index_offset: number(&trailer, 32),
        entries: [index.len() / 16, real().count(), zeroed.count()],
        first_entry: [low % (1 << 50), low >> 50, high % (1 << 55)],
    }
}

/// The disk as a sparse file.
fn unpack(stack: &Stack) -> NamedTempFile {
    let image = NamedTempFile::new().unwrap();
    image.as_file().set_len(stack.size()).unwrap();
    for extent in stack.layers()[0].extents().iter().filter(|extent| extent.data.is_some()) {
        let offset = extent.start.offset();
        let bytes = read(stack, offset, (extent.end.offset() - offset) as usize);
        for (at, block) in (offset..).step_by(4096).zip(bytes.chunks(4096)) {
            if !is_zero(block) {
                image.as_file().write_all_at(block, at).unwrap();
            }
        }
    }
    image
}

#[test]
#[ignore = "needs overlaybd's hello-world layer in AENV_OVERLAYBD_SAMPLE_A"]
fn sample_a_a_new_zfile_in_a_pax_tar_holds_its_program() {
    let blob = sample("AENV_OVERLAYBD_SAMPLE_A");
    assert_eq!(blob.len(), 642_560);
    let expected = Facts {
        blocks: 17_463,
        table_offset: 569_127,
        lsmt_bytes: 71_528_448,
        index_offset: 71_512_064,
        entries: [768, 515, 0],
        first_entry: [0, 8448, 8],
    };
    assert_eq!(facts(&blob[1536..][..639_491]), expected);

    let stack = stack(&[blob]);
    assert_eq!(stack.size(), DISK_SIZE);
    let first_mib = sha256(&read(&stack, 0, 1 << 20));
    assert_eq!(first_mib, "f1812ab378ea5eefc2eb8fab2a7a46f66d97d3ddc25144d0d7e937946373a166");
    let image = unpack(&stack);
    let hello = Command::new("debugfs").args(["-R", "cat /hello"]).arg(image.path()).output();
    let hello = hello.unwrap().stdout;
    assert_eq!(hello.len(), 13_256);
    assert_eq!(sha256(&hello), "d3f7d10e296e5c626ea78539cb38cd8dffd043bea3627da35ce3b20c0ac68014");
}

#[test]
#[ignore = "needs overlaybd's ext4_64.tar.gz in AENV_OVERLAYBD_SAMPLE_B"]
fn sample_b_an_old_bare_zfile_holds_a_clean_filesystem() {
    let packed = sample("AENV_OVERLAYBD_SAMPLE_B");
    assert_eq!(sha256(&packed), "08f7cf8ab96f34b9f537362677ed218faf079040b5f6ea4f1b23fe2ca40b2781");
    let mut archive = tar::Archive::new(flate2::read::GzDecoder::new(&packed[..]));
    let mut blob = Vec::new();
    archive.entries().unwrap().next().unwrap().unwrap().read_to_end(&mut blob).unwrap();
    assert_eq!(blob.len(), 4_737_695);
    assert_eq!(sha256(&blob), "c3a417552a6cf9ffa959b541850bab7d7f08f4255425bf8b48c85f7b36b378d9");
    let expected = Facts {
        blocks: 132_309,
        table_offset: 4_207_947,
        lsmt_bytes: 541_937_664,
        index_offset: 541_798_400,
        entries: [8448, 8323, 8209],
        first_entry: [0, 8272, 8],
    };
    assert_eq!(facts(&blob), expected);

    let stack = stack(&[blob]);
    assert_eq!(stack.size(), DISK_SIZE);
    let first_mib = sha256(&read(&stack, 0, 1 << 20));
    assert_eq!(first_mib, "7afc8295bdfac4e6189e2a10850384e91391d02e0e6d4931e1f7f09f9d54420b");
    let image = unpack(&stack);
    let check = Command::new("e2fsck").arg("-fn").arg(image.path()).output().unwrap();
    assert!(check.status.success(), "{}", String::from_utf8_lossy(&check.stdout));
}
