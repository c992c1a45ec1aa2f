use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::PathBuf;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rustix::fs::{CWD, FileType, Mode};

use crate::*;

const NONE: Attributes = Attributes { uid: None, gid: None, mode: None };

/// A volume, and beside it a directory `outside` with the file `secret`.
pub(crate) struct Fixture {
    pub dir: tempfile::TempDir,
    pub volumes: Volumes,
    pub volume: Volume,
    pub root: PathBuf,
    pub outside: PathBuf,
}

impl Fixture {
    pub fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let volumes = Volumes::open(&dir.path().join("volumes")).unwrap();
        let id = volumes.create().unwrap();
        let (root, outside) =
            (dir.path().join(format!("volumes/{id}/root")), dir.path().join("outside"));
        fs::create_dir(&outside).unwrap();
        fs::write(outside.join("secret"), "secret").unwrap();
        Self { volume: volumes.volume(&id).unwrap(), dir, volumes, root, outside }
    }

    fn write(&self, at: &str, text: &str, force: bool) -> Result<Entry, ContentError> {
        let upload = self.volume.upload(&path(at), NONE, force)?;
        upload.writer()?.write_all(text.as_bytes())?;
        upload.finish()
    }

    fn read(&self, at: &str) -> String {
        let mut text = String::new();
        self.volume.read(&path(at)).unwrap().read_to_string(&mut text).unwrap();
        text
    }

    fn scratch_is_empty(&self) -> bool {
        fs::read_dir(self.dir.path().join("volumes/scratch")).unwrap().next().is_none()
    }

    pub fn assert_outside_is_untouched(&self) {
        let secret = self.outside.join("secret");
        assert_eq!(fs::read_dir(&self.outside).unwrap().count(), 1);
        assert_eq!(fs::read(&secret).unwrap(), b"secret");
        let secret = fs::metadata(secret).unwrap();
        assert_eq!((secret.uid(), secret.nlink(), secret.mode() & 0o111), (0, 1, 0));
    }
}

fn path(text: &str) -> VolumePath {
    text.parse().unwrap()
}

pub(crate) fn seeded() -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_parsed_path_has_only_plain_names(text in "[a./]{0,12}") {
        if let Ok(parsed) = text.parse::<VolumePath>() {
            let shown = parsed.to_string();
            prop_assert!(shown == "/" || shown[1..].split('/').all(|n| !["", ".", ".."].contains(&n)));
            prop_assert_eq!(path(&shown), parsed);
        }
    }
}

#[test]
fn a_path_cannot_climb_out() {
    for text in ["..", "/../key", "a/../../key"] {
        assert!(matches!(text.parse::<VolumePath>(), Err(ContentError::Outside)), "{text}");
    }
}

#[test]
fn no_call_follows_a_symlink_out_of_the_volume() {
    let f = Fixture::new();
    symlink(&f.outside, f.root.join("absolute")).unwrap();
    symlink("../../../outside", f.root.join("relative")).unwrap();
    symlink(f.outside.join("secret"), f.root.join("file")).unwrap();
    let all = Attributes { uid: Some(7), gid: Some(7), mode: Some(0o777) };
    let mut outcomes =
        vec![f.volume.read(&path("file")).map(drop), f.volume.change(&path("file"), all).map(drop)];
    for link in ["absolute", "relative"] {
        let secret = format!("{link}/secret");
        outcomes.extend([
            f.volume.read(&path(&secret)).map(drop),
            f.volume.entry(&path(&secret)).map(drop),
            f.volume.list(&path(link), 1).map(drop),
            f.volume.change(&path(&secret), all).map(drop),
            f.volume.make_dir(&path(&format!("{link}/a/b")), all, true).map(drop),
            f.volume.remove(&path(&secret)),
            f.write(&secret, "changed", true).map(drop),
        ]);
    }
    assert!(outcomes.iter().all(|o| matches!(o, Err(ContentError::Outside))), "{outcomes:?}");

    assert_eq!(f.volume.list(&path("/"), 9).unwrap().count(), 3);
    assert!(f.write("file", "replaces the link", true).unwrap().metadata.is_file());
    f.volume.remove(&path("absolute")).unwrap();
    f.volumes.delete(&f.volume.id).unwrap();
    f.assert_outside_is_untouched();
    assert!(f.scratch_is_empty() && !f.root.exists());
}

#[test]
fn a_symlink_that_stays_inside_is_followed() {
    let f = Fixture::new();
    f.write("a/b/file", "text", true).unwrap();
    symlink("../a/b", f.root.join("a/link")).unwrap();
    assert_eq!(f.read("a/link/file"), "text");
    assert_eq!(f.volume.entry(&path("a/link")).unwrap().target.unwrap(), "../a/b");
}

#[test]
fn a_fifo_is_never_opened() {
    let f = Fixture::new();
    rustix::fs::mknodat(CWD, f.root.join("fifo"), FileType::Fifo, Mode::RWXU, 0).unwrap();
    assert!(matches!(f.volume.read(&path("fifo")), Err(ContentError::Invalid(_))));
    assert!(matches!(f.volume.list(&path("fifo"), 1), Err(ContentError::NotFound)));
    assert!(f.write("fifo", "text", true).unwrap().metadata.is_file());
}

#[test]
fn no_user_of_the_host_can_reach_a_volumes_files() {
    let f = Fixture::new();
    assert_eq!(fs::metadata(f.dir.path().join("volumes")).unwrap().mode() & 0o777, 0o700);
}

#[test]
fn an_upload_that_breaks_off_changes_nothing() {
    let f = Fixture::new();
    f.write("file", "old", false).unwrap();
    assert!(matches!(f.write("file", "new", false), Err(ContentError::Exists)));
    let upload = f.volume.upload(&path("file"), NONE, true).unwrap();
    upload.writer().unwrap().write_all(b"half").unwrap();
    drop(upload);
    assert_eq!(f.read("file"), "old");
    assert!(f.scratch_is_empty());
}

#[test]
fn a_tree_deeper_than_any_path_is_deleted() {
    let f = Fixture::new();
    let mut dir = f.volume.root.try_clone().unwrap();
    for _ in 0..5000 {
        rustix::fs::mkdirat(&dir, "d", Mode::RWXU).unwrap();
        dir = entry::child(&dir, c"d").unwrap();
    }
    drop(dir);
    assert_eq!(f.volume.list(&path("/"), 3).unwrap().last().unwrap().unwrap().path, "/d/d/d");
    f.volume.remove(&path("d")).unwrap();
    assert!(f.scratch_is_empty() && !f.root.join("d").exists());
}
