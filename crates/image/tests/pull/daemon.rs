//! A disk daemon in a process of its own, and the loop of a pull.

use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::{env, fs};

use aenv_disks::{DaemonConfig, Disks, run_daemon};
use aenv_image::{ConvertError, Image, base_key, convert, format, layer_key};
use aenv_types::{BlobId, MIB};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::fixture::{Layout, Tar, assert_says, open, sh};

pub struct Daemon {
    pub disks: Disks,
    pub disk_bytes: u64,
    process: Child,
    dir: TempDir,
}

impl Daemon {
    pub async fn start() -> Self {
        Self::with(1024 * MIB, "2g").await
    }

    /// With a store that is full at `store_size`.
    pub async fn with(disk_bytes: u64, store_size: &str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let script = r#"mkdir "$1/store"; mount -t tmpfs -o "size=$2" store "$1/store""#;
        sh(script, &[&dir.path(), &store_size]);
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--nocapture", "the_empty_filesystem_is"]).env("DAEMON_DIR", dir.path());
        let mut process = command.stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(process.stdout.as_mut().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().ends_with("ready")));
        let disks = Disks::connect(&dir.path().join("run")).await.unwrap();
        Self { disks, disk_bytes, process, dir }
    }

    pub async fn pull(&self, source: &str) -> Result<Vec<BlobId>, ConvertError> {
        self.stack(&open(source).await.unwrap()).await
    }

    pub async fn stack(&self, image: &Image) -> Result<Vec<BlobId>, ConvertError> {
        let mut stack = vec![format(&self.disks, self.disk_bytes).await?];
        for index in 0..image.layers().len() {
            let layer = image.fetch(index, |_| {}).await.unwrap();
            stack.push(convert(&self.disks, &stack, self.disk_bytes, layer, |_| {}).await?);
        }
        Ok(stack)
    }

    /// Checks the filesystem, then runs a script with it mounted at `$1` and the disk at `$2`.
    pub async fn inspect(&self, stack: &[BlobId], script: &str) -> String {
        let export = self.disks.drive(stack, self.disk_bytes).await.unwrap();
        let mount = tempfile::tempdir().unwrap();
        let report = sh(r#"e2fsck -fn "$1" 2>&1"#, &[&export.path()]);
        assert!(!report.contains("? no"), "{report}");
        let script = format!("mount -o loop,ro,nodev \"$2\" \"$1\"\n{script}\numount \"$1\"");
        let describe = include_str!("describe.py");
        let said = sh(
            r#"unshare --mount sh -euc "$1" sh "$2" "$3" "$4""#,
            &[&script, &mount.path(), &export.path(), &describe],
        );
        export.release().await.unwrap();
        said
    }

    pub async fn describe(&self, stack: &[BlobId]) -> String {
        self.inspect(stack, r#"python3 -c "$3" "$1""#).await
    }

    /// The bytes that each file in the store takes.
    pub fn stored(&self) -> Vec<(String, u64)> {
        let files = sh(r#"find "$1/store" -type f"#, &[&self.dir.path()]);
        let size = |path: &str| Some((path.to_owned(), fs::metadata(path).ok()?.blocks() * 512));
        files.lines().filter_map(size).collect()
    }

    pub fn size_of(&self, layer: &BlobId) -> u64 {
        self.stored().iter().filter(|(path, _)| path.contains(layer.as_str())).map(|f| f.1).sum()
    }

    pub fn has_loop_device(&self) -> bool {
        sh("losetup --list", &[]).contains(self.dir.path().to_str().unwrap())
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.process)
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = kill_process(self.pid(), Signal::TERM);
        let _ = self.process.wait();
        // The store, and the files of a daemon that was killed.
        let script = r#"cut -d' ' -f2 /proc/mounts | grep -F "$1/" | xargs umount --lazy"#;
        sh(script, &[&self.dir.path()]);
    }
}

#[tokio::test]
async fn the_empty_filesystem_is_small_and_leaves_guests_nothing_to_initialise() {
    // `Daemon` runs this program again, and this test in it.
    if let Some(dir) = env::var_os("DAEMON_DIR").map(PathBuf::from) {
        let config = DaemonConfig::new(dir.join("store"), dir.join("run"));
        return run_daemon(&config, || println!("ready")).unwrap();
    }
    let daemon = Daemon::with(64 << 30, "2g").await;
    let stack = daemon.pull(&Layout::of(&[Tar::default().end(), vec![]]).source()).await.unwrap();

    let sizes: Vec<_> = stack.iter().map(|layer| daemon.size_of(layer)).collect();
    assert!(matches!(sizes[..], [1..2_000_000, 1..100_000, 1..100_000]), "{sizes:?}");
    let dump = daemon.inspect(&stack, r#"dumpe2fs "$2" | tr -s ' '"#).await;
    for fact in ["state: clean\n", "Reserved block count: 0\n", "journal size: 64M", "has_journal"]
    {
        assert!(dump.contains(fact), "{fact} is not in {}", &dump[..2500]);
    }
    assert_eq!(dump.matches("ITABLE_ZEROED").count(), 512);
    assert!(!dump.contains("orphan_file") && !dump.contains("needs_recovery"));
    assert_says(format(&daemon.disks, MIB).await, "too small");
}

#[test]
fn a_key_depends_on_the_disks_size_the_very_parents_and_the_diff_id() {
    let (a, b) = (BlobId::random(), BlobId::random());
    let key = |parents: &[&BlobId], diff_id| {
        layer_key(&parents.iter().copied().cloned().collect::<Vec<_>>(), diff_id)
    };
    assert_eq!(key(&[&a, &b], "x"), key(&[&a, &b], "x"));
    for other in [key(&[&b, &a], "x"), key(&[&b], "x"), key(&[&a, &b], "y")] {
        assert_ne!(key(&[&a, &b], "x"), other);
    }
    assert_ne!(base_key(1 << 30), base_key(2 << 30));
}
