//! Exports as the files of a FUSE mount.

mod filesystem;
mod workers;

use std::fs::{self, File};
use std::io;
use std::num::NonZero;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fuser::{BackgroundSession, Config, Notifier, Session, SessionACL};
use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags};
use rustix::process::{getegid, geteuid};

use self::filesystem::ExportFs;
use self::workers::Workers;
use super::DaemonError;
use super::files::Files;
use super::janitor::Janitor;
use super::transfers::Transfers;

#[derive(Debug)]
pub(super) struct Mount {
    point: MountPoint,
    session: BackgroundSession,
}

/// Unmounts on drop.
#[derive(Debug)]
struct MountPoint(PathBuf);

impl Mount {
    /// Replaces whatever a dead daemon has left mounted at `path`.
    pub(super) fn new(
        path: PathBuf,
        files: Arc<Files>,
        janitor: Janitor,
        transfers: Arc<Transfers>,
    ) -> Result<Self, DaemonError> {
        let device = File::options().read(true).write(true).open("/dev/fuse");
        let device = device.map_err(DaemonError::Device)?;
        // The threads block on the host's disk, so there are more of them than cores.
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        let threads = (2 * cores).clamp(8, 64);
        let (workers, kernel) = (Workers::new(threads), Arc::default());
        let filesystem = ExportFs { files, janitor, transfers, workers, kernel };
        Self::start(&path, device, filesystem, threads)
            .map_err(|source| DaemonError::Mount { path, source })
    }

    fn start(path: &Path, device: File, filesystem: ExportFs, threads: usize) -> io::Result<Self> {
        unmount_all(path)?;
        fs::create_dir_all(path)?;
        let options = std::ffi::CString::new(format!(
            "fd={},rootmode=40000,user_id={},group_id={},allow_other",
            device.as_raw_fd(),
            geteuid().as_raw(),
            getegid().as_raw(),
        ))?;
        let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOATIME;
        rustix::mount::mount("aenv", path, "fuse.aenv", flags, options.as_c_str())?;
        let point = MountPoint(path.to_owned());

        let mut config = Config::default();
        config.n_threads = Some(threads);
        let kernel = Arc::clone(&filesystem.kernel);
        let session = Session::from_fd(filesystem, device.into(), SessionACL::All, config)?;
        kernel.get_or_init(|| session.notifier());
        Ok(Self { point, session: session.spawn()? })
    }

    pub(super) fn notifier(&self) -> Notifier {
        self.session.notifier()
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
