//! Disks that e2fsprogs has made, read back.
#![allow(clippy::unwrap_used, reason = "a failure here is a failure of the test")]

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use aenv_ext4::{Damaged, Filesystem, ROOT};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tempfile::TempDir;

const DIRECTORY: u32 = 0o040_000;
const LINK: u32 = 0o120_000;
const KIND: u32 = 0o170_000;

/// Each path's mode, time and contents.
type Tree = BTreeMap<PathBuf, (u32, i64, Vec<u8>)>;

fn run(dir: &Path, script: &str) {
    let mut shell = Command::new("sh");
    let output = shell
        .args(["-ec", script])
        .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
        .current_dir(dir)
        .output()
        .unwrap();
    assert!(output.status.success(), "{script}: {output:?}");
}

/// Makes `files`, and `disk` of them with these options of `mke2fs`.
fn disk(options: &str) -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    let files = dir.path().join("files");
    fs::create_dir_all(files.join("many")).unwrap();
    for number in 0..700 {
        fs::write(
            files.join(format!("many/a name that takes some room {number}")),
            number.to_string(),
        )
        .unwrap();
    }
    // So many pieces need a tree of extents, or lists of two levels.
    let holes = File::create(files.join("holes")).unwrap();
    (0..600_u64).for_each(|piece| {
        holes.write_all_at(&piece.to_le_bytes().repeat(100), piece * 12_289).unwrap()
    });
    holes.set_len(9_000_000).unwrap();
    symlink("holes", files.join("short")).unwrap();
    symlink("x".repeat(200), files.join("long")).unwrap();
    run(
        dir.path(),
        &format!("mke2fs -q {options} -d files disk 32M; e2fsck -fyD disk || test $? = 1"),
    );
    dir
}

fn open(bytes: Arc<Vec<u8>>) -> io::Result<Filesystem> {
    let size = bytes.len() as u64;
    let read = move |buffer: &mut [u8], at| {
        buffer.copy_from_slice(&bytes[usize::try_from(at).unwrap()..][..buffer.len()]);
        Ok(())
    };
    Filesystem::open(Box::new(read), size)
}

fn opened(dir: &TempDir) -> io::Result<Filesystem> {
    open(fs::read(dir.path().join("disk")).unwrap().into())
}

fn walk(disk: &Filesystem, directory: u32, path: &Path, tree: &mut Tree) -> io::Result<()> {
    for entry in disk.list(directory)?.0.iter().filter(|entry| &*entry.name != b"lost+found") {
        let (inode, path) =
            (disk.inode(entry.inode)?, path.join(&*String::from_utf8_lossy(&entry.name)));
        let contents = match inode.mode & KIND {
            // A damaged disk may have a directory inside itself.
            DIRECTORY if path.iter().count() < 3 => {
                walk(disk, entry.inode, &path, tree).map(|()| Vec::new())?
            }
            LINK => disk.read_link(&inode)?,
            _ => [disk.read(&inode, 0, 5000)?, disk.read(&inode, 5000, 10 << 20)?].concat(),
        };
        tree.insert(path, (inode.mode, inode.modified.0, contents));
    }
    Ok(())
}

fn read_back(disk: &Filesystem) -> io::Result<Tree> {
    let mut tree = Tree::new();
    walk(disk, ROOT, Path::new(""), &mut tree).map(|()| tree)
}

fn on_the_host(top: &Path, path: &Path, tree: &mut Tree) {
    for entry in fs::read_dir(top.join(path)).unwrap().map(Result::unwrap) {
        let (found, path) = (entry.metadata().unwrap(), path.join(entry.file_name()));
        let contents = match found.mode() & KIND {
            DIRECTORY => (on_the_host(top, &path, tree), Vec::new()).1,
            LINK => fs::read_link(entry.path()).unwrap().into_os_string().into_encoded_bytes(),
            _ => fs::read(entry.path()).unwrap(),
        };
        tree.insert(path, (found.mode(), found.mtime(), contents));
    }
}

#[test]
fn every_layout_gives_back_the_files_that_it_was_made_of() {
    for options in [
        "-t ext4 -b 4096",
        "-t ext4 -b 1024 -g 512 -O meta_bg,^resize_inode,^flex_bg -N 1024",
        "-t ext2 -b 1024 -I 128",
    ] {
        let (dir, mut expected) = (disk(options), Tree::new());
        on_the_host(&dir.path().join("files"), Path::new(""), &mut expected);
        assert!(read_back(&opened(&dir).unwrap()).unwrap() == expected, "{options}");
    }
}

#[test]
fn only_what_the_journal_has_committed_and_not_revoked_is_seen() {
    for checksums in ["", "-c -v 2", "-c -v 3"] {
        let dir = disk("-t ext4 -b 4096");
        let script = format!(
            r#"block() {{ debugfs -R "bmap \"/many/a name that takes some room $1\" 0" disk; }}
            head -c 4096 /dev/zero | tr '\0' J > new
            printf '%s\n' 'jo {checksums}' "jw -b $(block 1) new" "jw -b $(block 2) new" "jw -r $(block 2)" \
                "jw -c -b $(block 3) new" jc | debugfs -w -f - disk"#
        );
        run(dir.path(), &script);
        let tree = read_back(&opened(&dir).unwrap()).unwrap();
        let contents =
            |number| &tree[Path::new(&format!("many/a name that takes some room {number}"))].2[..];
        assert_eq!([1, 2, 3].map(contents), [b"J", b"2", b"3"], "{checksums}");
    }
}

#[test]
fn a_feature_that_would_give_wrong_bytes_is_refused() {
    let error = opened(&disk("-t ext4 -O inline_data")).unwrap_err();
    assert!(Damaged::is(&error) && error.to_string().contains("feature"), "{error}");
}

#[test]
fn damage_anywhere_in_the_metadata_is_an_error_and_never_a_panic() {
    let sound =
        fs::read(disk("-t ext4 -b 1024 -N 800 -O ^has_journal").path().join("disk")).unwrap();
    let used = Vec::from_iter((0..600_000).filter(|at| sound[*at] != 0));
    let place = prop_oneof![1024..1400_usize, 2048..2200_usize, proptest::sample::select(used)];
    let config = ProptestConfig {
        cases: 40,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    };
    proptest!(config, |(damage in proptest::collection::vec((place, any::<u8>()), 1..20))| {
        let mut bytes = sound.clone();
        damage.into_iter().for_each(|(at, byte)| bytes[at] = byte);
        let read = open(bytes.into()).and_then(|disk| disk.free_bytes().and(read_back(&disk)));
        prop_assert!(read.err().is_none_or(|error| Damaged::is(&error)));
    });
}
