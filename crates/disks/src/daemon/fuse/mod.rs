//! The daemon's two FUSE mounts: exports as files, and the trees of files that are in disks.

mod filesystem;
mod trees;
mod workers;

use std::fs::{self, File};
use std::io;
use std::num::NonZero;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use fuser::{BackgroundSession, Config, Filesystem, INodeNo, Notifier, Session, SessionACL};
use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags};
use rustix::process::{getegid, geteuid};

use self::filesystem::ExportFs;
use self::trees::TreeFs;
use self::workers::Workers;
use super::DaemonError;
use super::files::Files;
use super::janitor::Janitor;
use super::transfers::Transfers;

#[derive(Debug)]
pub(super) struct Mount {
    point: MountPoint,
    session: BackgroundSession,
    pub(super) listing: Listing,
}

/// The exports at the top of a mount.
#[derive(Clone, Debug)]
pub(super) struct Listing {
    pub(super) dir: PathBuf,
    pub(super) files: Arc<Files>,
    kernel: Notifier,
}

impl Listing {
    /// Has the kernel forget a name, and all that it has cached below it.
    pub(super) fn drop_from_kernel(&self, name: &str) {
        // This fails only if the kernel never saw the name, or the mount has gone.
        let _ = self.kernel.inval_entry(INodeNo::ROOT, name.as_ref());
    }
}

/// Unmounts on drop.
#[derive(Debug)]
struct MountPoint(PathBuf);

impl Mount {
    pub(super) fn of_files(
        path: PathBuf,
        janitor: Janitor,
        transfers: Arc<Transfers>,
    ) -> Result<Self, DaemonError> {
        let (workers, kernel, files) =
            (Workers::new(threads()), Arc::<OnceLock<_>>::default(), Arc::default());
        let filesystem = ExportFs {
            files: Arc::clone(&files),
            janitor,
            transfers,
            workers,
            kernel: Arc::clone(&kernel),
        };
        let mount = Self::new(path, MountFlags::empty(), filesystem, files)?;
        kernel.get_or_init(|| mount.session.notifier());
        Ok(mount)
    }

    pub(super) fn of_trees(path: PathBuf, transfers: Arc<Transfers>) -> Result<Self, DaemonError> {
        let trees = Arc::default();
        Self::new(path, MountFlags::RDONLY, TreeFs { trees: Arc::clone(&trees), transfers }, trees)
    }

    /// Replaces whatever a dead daemon has left mounted at `path`.
    fn new(
        path: PathBuf,
        flags: MountFlags,
        filesystem: impl Filesystem,
        files: Arc<Files>,
    ) -> Result<Self, DaemonError> {
        let device = File::options().read(true).write(true).open("/dev/fuse");
        let device = device.map_err(DaemonError::Device)?;
        let start = || {
            unmount_all(&path)?;
            fs::create_dir_all(&path)?;
            let options = std::ffi::CString::new(format!(
                "fd={},rootmode=40000,user_id={},group_id={},allow_other",
                device.as_raw_fd(),
                geteuid().as_raw(),
                getegid().as_raw(),
            ))?;
            let flags = flags | MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOATIME;
            rustix::mount::mount("aenv", &path, "fuse.aenv", flags, options.as_c_str())?;
            let point = MountPoint(path.clone());

            let mut config = Config::default();
            config.n_threads = Some(threads());
            let session = Session::from_fd(filesystem, device.into(), SessionACL::All, config)?;
            let listing = Listing { dir: path.clone(), files, kernel: session.notifier() };
            Ok(Self { point, session: session.spawn()?, listing })
        };
        start().map_err(|source| DaemonError::Mount { path, source })
    }

    /// Unmounts and waits for the threads. Whoever still has a file open gets errors.
    pub(super) fn unmount(self) -> Result<(), DaemonError> {
        unmount_all(&self.point.0)
            .and_then(|()| self.session.join())
            .map_err(|source| DaemonError::Unmount { path: self.point.0.clone(), source })
    }
}

impl Drop for MountPoint {
    fn drop(&mut self) {
        if let Err(error) = unmount_all(&self.0) {
            tracing::error!("cannot unmount {}: {error}", self.0.display());
        }
    }
}

fn unmount_all(path: &Path) -> io::Result<()> {
    // Forcing ends the connection even while files are open or bound elsewhere.
    let flags = UnmountFlags::FORCE | UnmountFlags::DETACH | UnmountFlags::NOFOLLOW;
    loop {
        match rustix::mount::unmount(path, flags) {
            Ok(()) => {}
            Err(Errno::INVAL | Errno::NOENT) => return Ok(()),
            Err(error) => return Err(error.into()),
        }
    }
}

/// The threads block on the host's disk, so there are more of them than cores.
fn threads() -> usize {
    (2 * std::thread::available_parallelism().map_or(1, NonZero::get)).clamp(8, 64)
}
