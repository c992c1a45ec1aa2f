//! A daemon on a thread, and ways to look at its files.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use aenv_disks::{DaemonConfig, DaemonError, DiskExport, Disks, Export, run_daemon};
use aenv_store::Store;
use aenv_types::BlobId;
use rustix::fs::OFlags;
use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::thread::UnshareFlags;
use tempfile::TempDir;

pub const PAGE: usize = 4096;
pub const SIZE: u64 = 64 << 20;

/// The export under test, which `AENV_DISK_EXPORT` names as it does for a server.
pub fn export() -> DiskExport {
    match std::env::var("AENV_DISK_EXPORT").as_deref() {
        Ok("ublk") => DiskExport::Ublk,
        Ok("fuse") | Err(_) => DiskExport::Fuse,
        Ok(other) => panic!("{other} is no export"),
    }
}

/// A directory, and a mount namespace for this thread and those that it starts, so that even a
/// failed test leaves nothing mounted.
pub struct Scratch {
    pub config: DaemonConfig,
    pub dir: TempDir,
}

impl Scratch {
    pub fn new() -> Self {
        // SAFETY: only unsharing the table of descriptors can break another thread.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }.unwrap();
        let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
        rustix::mount::mount_change("/", private).unwrap();
        // Unlike `/tmp`, it is on a disk, whose pages can leave the cache.
        fs::create_dir_all("/var/tmp").unwrap();
        let dir = TempDir::new_in("/var/tmp").unwrap();
        // Longer than a socket's address can be.
        let run_dir = dir.path().join("run".repeat(50));
        Self { config: DaemonConfig::new(dir.path().join("store"), run_dir), dir }
    }

    /// With the store on a filesystem of 4 MiB.
    pub fn small() -> Self {
        let scratch = Self::new();
        let store = &scratch.config.store;
        fs::create_dir(store).unwrap();
        rustix::mount::mount("tmpfs", store, "tmpfs", MountFlags::empty(), c"size=4m").unwrap();
        scratch
    }

    pub fn mount_point(&self) -> PathBuf {
        self.config.run_dir.join("diskd/files")
    }

    pub fn mounts(&self) -> usize {
        let mounts = fs::read_to_string("/proc/thread-self/mounts").unwrap();
        mounts.matches(self.mount_point().to_str().unwrap()).count()
    }

    pub fn staged(&self) -> usize {
        fs::read_dir(self.config.store.join("staging")).unwrap().count()
    }

    pub fn blob(&self, id: &BlobId) -> PathBuf {
        self.config.store.join("blobs").join(id.as_str())
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        for mount in [&self.mount_point(), &self.config.store] {
            let _ = rustix::mount::unmount(mount, UnmountFlags::FORCE | UnmountFlags::DETACH);
        }
    }
}

pub struct Daemon {
    pub disks: Disks,
    pub store: Store,
    pub scratch: Scratch,
    thread: JoinHandle<Result<(), DaemonError>>,
}

impl Daemon {
    pub async fn start() -> Self {
        Self::start_in(Scratch::new()).await
    }

    pub async fn start_in(scratch: Scratch) -> Self {
        let (ready, is_ready) = tokio::sync::oneshot::channel();
        let config = scratch.config.clone();
        let thread = thread::spawn(move || run_daemon(&config, || ready.send(()).unwrap()));
        if is_ready.await.is_err() {
            panic!("the daemon did not start: {:?}", thread.join());
        }
        let disks = Disks::connect(&scratch.config.run_dir).await.unwrap();
        Self { disks, store: Store::open(&scratch.config.store).unwrap(), scratch, thread }
    }

    pub async fn stop(self) -> Scratch {
        self.disks.shutdown().await.unwrap();
        assert_eq!(self.scratch.mounts(), 0);
        self.thread.join().unwrap().unwrap();
        self.scratch
    }

    /// A drive of the export under test.
    pub async fn drive(&self, layers: &[BlobId]) -> Export {
        self.disks.drive_as(export(), layers, SIZE).await.unwrap()
    }

    /// `below`, and a layer with `bytes` at `offset`.
    pub async fn layer(&self, below: &[BlobId], offset: u64, bytes: &[u8]) -> Vec<BlobId> {
        let drive = self.disks.drive(below, SIZE).await.unwrap();
        open(&drive).write_all_at(bytes, offset).unwrap();
        let layers = drive.seal().await.unwrap();
        drive.release().await.unwrap();
        layers
    }

    pub async fn read(&self, layers: &[BlobId], offset: u64, length: usize) -> Vec<u8> {
        read(&open(&self.disks.drive(layers, SIZE).await.unwrap()), offset, length)
    }

    pub fn files(&self) -> usize {
        fs::read_dir(self.scratch.mount_point()).unwrap().count()
    }

    /// How many descriptors the daemon has on files of its store.
    pub fn descriptors(&self) -> usize {
        let links = fs::read_dir("/proc/self/fd").unwrap().flatten();
        let targets = links.filter_map(|link| fs::read_link(link.path()).ok());
        let store = &self.scratch.config.store;
        targets.filter(|target| target.starts_with(store) && target != store).count()
    }
}

/// An export opened with `O_DIRECT`, as QEMU opens a device.
pub struct Direct(File);

impl Direct {
    pub fn open(export: &Export) -> Self {
        let direct = OFlags::DIRECT.bits().cast_signed();
        Self(
            File::options()
                .read(true)
                .write(true)
                .custom_flags(direct)
                .open(export.path())
                .unwrap(),
        )
    }

    pub fn read(&self, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        aligned(length, |buffer| self.0.read_exact_at(buffer, offset).map(|()| buffer.to_vec()))
    }

    pub fn write(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        aligned(bytes.len(), |buffer| {
            buffer.copy_from_slice(bytes);
            self.0.write_all_at(buffer, offset)
        })
    }
}

fn aligned<T>(length: usize, with: impl FnOnce(&mut [u8]) -> T) -> T {
    let mut room = vec![0xEE; length + PAGE];
    let start = room.as_ptr().align_offset(PAGE);
    with(&mut room[start..][..length])
}

/// As Firecracker opens a disk: if the host caches it, then through that cache.
pub fn open(export: &Export) -> File {
    open_path(export.path())
}

pub fn open_path(path: &Path) -> File {
    File::options().read(true).write(true).open(path).unwrap()
}

pub fn read(file: &File, offset: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0xEE; length];
    file.read_exact_at(&mut bytes, offset).unwrap();
    bytes
}

/// Bytes that differ by seed and by position.
pub fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut state = seed.wrapping_mul(0x9E37_79B9_7F4A_7C15) | 1;
    let mut bytes = Vec::with_capacity(length + 8);
    while bytes.len() < length {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        bytes.extend_from_slice(&state.to_le_bytes());
    }
    bytes.truncate(length);
    bytes
}

pub async fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(20);
    while !holds() {
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}
