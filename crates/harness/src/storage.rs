//! Shared stores, and small disks.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal};
use tempfile::TempDir;

use crate::{Background, eventually, isolate, output_of};

const ADDRESS: &str = "127.0.0.1:9000";
const USER: &str = "aenv-tests";
const PASSWORD: &str = "only-in-its-namespace";

/// Given to every `aenv` of a test, so that none looks for S3 or for keys anywhere else.
pub fn point_at_minio(command: &mut Command) -> &mut Command {
    let names = std::env::vars_os().map(|(name, _)| name);
    for name in names.filter(|name| name.as_encoded_bytes().starts_with(b"AWS_")) {
        command.env_remove(name);
    }
    command.env("AWS_ENDPOINT_URL", format!("http://{ADDRESS}")).env("AWS_REGION", "us-east-1");
    command.env("AWS_ACCESS_KEY_ID", USER).env("AWS_SECRET_ACCESS_KEY", PASSWORD)
}

/// A directory, or a bucket of a real MinIO.
#[derive(Debug)]
pub struct SharedStore {
    minio: Option<Background>,
    location: String,
    dir: TempDir,
}

impl SharedStore {
    pub fn directory() -> Self {
        let dir = scratch("store-");
        fs::create_dir(dir.path().join("bucket")).unwrap();
        Self { minio: None, location: dir.path().join("bucket").display().to_string(), dir }
    }

    /// Starts MinIO with an empty bucket. A test that calls this has `minio_` in its name.
    pub async fn minio() -> Self {
        let mut store = Self { location: "s3://bucket/some/prefix".into(), ..Self::directory() };
        store.start().await;
        store
    }

    /// Returns the value for `--store`.
    pub fn location(&self) -> &str {
        &self.location
    }

    /// Starts MinIO again after [`Self::stop`].
    pub async fn start(&mut self) {
        isolate();
        let program = cache().join("minio/bin/minio");
        assert!(program.exists(), "there is no MinIO; scripts/conda installs it");
        let mut command = Command::new(program);
        command.env_clear().env("HOME", self.dir.path().join(".home"));
        command.env("MINIO_ROOT_USER", USER).env("MINIO_ROOT_PASSWORD", PASSWORD);
        // The last lets it use a directory on the root filesystem.
        command.envs([("MINIO_UPDATE", "off"), ("MINIO_BROWSER", "off"), ("MINIO_CI_CD", "on")]);
        command.args(["server", "--quiet", "--address", "0.0.0.0:9000"]).arg(self.dir.path());
        self.minio = Some(Background::spawn(command.stdout(Stdio::null()).stderr(Stdio::null())));
        eventually("MinIO is ready", async || is_ready().unwrap_or(false)).await;
    }

    /// Kills MinIO, so that connections to it are refused.
    pub fn stop(&mut self) {
        self.minio = None;
    }

    /// While it is frozen MinIO takes connections, and answers nothing.
    pub fn freeze(&self, frozen: bool) {
        let pid = Pid::from_child(&self.minio.as_ref().unwrap().0);
        rustix::process::kill_process(pid, if frozen { Signal::STOP } else { Signal::CONT })
            .unwrap();
    }

    /// The path of each blob, in order. MinIO has a directory for each.
    pub fn blobs(&self) -> Vec<PathBuf> {
        let mut blobs = Vec::new();
        find_blobs(&self.dir.path().join("bucket"), &mut blobs);
        blobs.sort();
        blobs
    }
}

fn is_ready() -> std::io::Result<bool> {
    let (mut stream, mut reply) = (TcpStream::connect(ADDRESS)?, String::new());
    write!(stream, "GET /minio/health/cluster HTTP/1.0\r\nhost: {ADDRESS}\r\n\r\n")?;
    stream.read_to_string(&mut reply)?;
    Ok(reply.split(' ').nth(1) == Some("200"))
}

fn find_blobs(dir: &Path, blobs: &mut Vec<PathBuf>) {
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        if entry.file_name().display().to_string().matches('-').count() >= 4 {
            blobs.push(entry.path());
        } else {
            find_blobs(&entry.path(), blobs);
        }
    }
}

/// What the files under `dir` take on the disk. Any of them may be changing.
pub fn bytes_on_disk(dir: &Path) -> u64 {
    let size = |entry: fs::DirEntry| match entry.metadata() {
        Ok(metadata) if metadata.is_dir() => bytes_on_disk(&entry.path()),
        Ok(metadata) => std::os::unix::fs::MetadataExt::blocks(&metadata) * 512,
        Err(_) => 0,
    };
    fs::read_dir(dir).into_iter().flatten().flatten().map(size).sum()
}

/// A directory beside the seeds, whose files can be linked into it.
pub fn scratch(prefix: &str) -> TempDir {
    fs::create_dir_all(cache()).unwrap();
    TempDir::with_prefix_in(prefix, cache()).unwrap()
}

/// A filesystem that a test can fill.
#[derive(Debug)]
pub struct SmallDisk(TempDir);

impl SmallDisk {
    pub fn new(mib: u32) -> Self {
        let dir = scratch("disk-");
        let options = format!("size={mib}m,mode=755");
        let arguments = ["-t", "tmpfs", "-o", &options, "tmpfs"];
        output_of(Command::new("mount").args(arguments).arg(dir.path()));
        Self(dir)
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn free(&self) -> u64 {
        let space = rustix::fs::statvfs(self.path()).unwrap();
        space.f_bavail * space.f_frsize
    }

    /// Takes or gives back space, until this much is free.
    pub fn leave_free(&self, bytes: u64) {
        let filler =
            fs::File::options().create(true).append(true).open(self.path().join("filler")).unwrap();
        let lacking = bytes.saturating_sub(self.free());
        filler.set_len(filler.metadata().unwrap().len().saturating_sub(lacking)).unwrap();
        let excess = self.free().saturating_sub(bytes);
        // Whoever else is writing may get the last of it first.
        let mut filler = std::io::BufWriter::with_capacity(1 << 20, filler);
        let _ = std::io::copy(&mut std::io::repeat(0).take(excess), &mut filler);
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let _ = rustix::mount::unmount(self.path(), rustix::mount::UnmountFlags::DETACH);
    }
}

/// The directory in which kernels, images and seeds are kept from one test to the next.
pub fn cache() -> PathBuf {
    let usual = || std::env::home_dir().unwrap().join(".cache/aenv/tests");
    std::env::var_os("AENV_TEST_CACHE").map_or_else(usual, PathBuf::from)
}
