//! A directory for each VMM, on a filesystem in memory.
//!
//! Firecracker syncs its state file while the guest is stopped, and its jailer needs device nodes
//! and execution. A tmpfs of our own makes the first free and allows the rest wherever it lies.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use aenv_types::{MIB, random_hex};
use rustix::fs::{Mode, OFlags};
use rustix::mount::{MountFlags, UnmountFlags};
use rustix::process::{Pid, PidfdFlags, Signal};

/// Device state is some tens of KiB. A VMM that its guest has taken over could write any amount.
const MOST_STATE_BYTES: u64 = 16 * MIB;
const PID_FILE: &str = "pid";

/// The mount that holds every jail of one server. Dropping it unmounts it.
#[derive(Debug)]
pub struct Jails(PathBuf);

impl Jails {
    /// Mounts at `path`, after ending the VMMs that a crashed server left there.
    pub fn mount(path: &Path) -> io::Result<Self> {
        fs::create_dir_all(path)?;
        for jail in fs::read_dir(path)? {
            end_leftover(&jail?.path());
        }
        while rustix::mount::unmount(path, UnmountFlags::DETACH).is_ok() {}
        rustix::mount::mount("aenv-jails", path, "tmpfs", MountFlags::NOSUID, c"mode=0700")?;
        Ok(Self(path.canonicalize()?))
    }

    /// For a server that is about to exit, whoever still refers to this.
    pub fn unmount(&self) {
        // It fails only if that has been done.
        let _ = rustix::mount::unmount(&self.0, UnmountFlags::DETACH);
    }

    /// A new jail whose VMM will live in `root`, a path under it.
    pub(crate) fn create(&self, root: &Path) -> io::Result<Jail> {
        let dir = self.0.join(random_hex::<8>());
        let jail = Jail { root: dir.join(root), dir };
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&jail.root)?;
        Ok(jail)
    }
}

impl Drop for Jails {
    fn drop(&mut self) {
        self.unmount();
    }
}

fn end_leftover(jail: &Path) -> Option<()> {
    let pid = Pid::from_raw(fs::read_to_string(jail.join(PID_FILE)).ok()?.parse().ok()?)?;
    let process = rustix::process::pidfd_open(pid, PidfdFlags::empty()).ok()?;
    // The number may be another program's by now. Only a VMM works on this filesystem.
    let working_dir = fs::metadata(format!("/proc/{}/cwd", pid.as_raw_nonzero())).ok()?;
    if working_dir.dev() == fs::metadata(jail).ok()?.dev() {
        rustix::process::pidfd_send_signal(&process, Signal::KILL).ok()?;
    }
    Some(())
}

/// One VMM's directory. Dropping it removes it.
#[derive(Debug)]
pub(crate) struct Jail {
    pub dir: PathBuf,
    /// The VMM's working directory, and its root when it is confined. The VMM can write here.
    pub root: PathBuf,
}

impl Jail {
    pub fn record(&self, pid: u32) -> io::Result<()> {
        fs::write(self.dir.join(PID_FILE), pid.to_string())
    }

    /// Writes a file for the VMM to read. Call it only before the guest has run.
    pub fn give(&self, name: &str, contents: &[u8]) -> io::Result<()> {
        let path = self.root.join(name);
        fs::write(&path, contents)?;
        Ok(rustix::fs::chmod(&path, Mode::from_raw_mode(0o644))?)
    }

    /// Reads and removes a file that the VMM has written, trusting nothing about it.
    pub fn take(&self, name: &str) -> io::Result<Vec<u8>> {
        let path = self.root.join(name);
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(&path, flags, Mode::empty())?);
        let metadata = file.metadata()?;
        if !metadata.is_file() || !(1..=MOST_STATE_BYTES).contains(&metadata.len()) {
            return Err(io::Error::other("it is not a file of a plausible size"));
        }
        let mut contents = Vec::new();
        file.take(MOST_STATE_BYTES).read_to_end(&mut contents)?;
        fs::remove_file(path)?;
        Ok(contents)
    }
}

impl Drop for Jail {
    fn drop(&mut self) {
        match fs::remove_dir_all(&self.dir) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                tracing::warn!("cannot remove {}: {error}", self.dir.display());
            }
            _ => {}
        }
    }
}

/// Calls `open` with a name for `dir/name` that fits a socket address however long `dir` is.
pub(crate) fn with_short_path<T>(
    dir: &Path,
    name: &str,
    open: impl FnOnce(&Path) -> io::Result<T>,
) -> io::Result<T> {
    let dir = File::open(dir)?;
    open(Path::new(&format!("/proc/self/fd/{}/{name}", dir.as_raw_fd())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_left_by_the_vmm_is_not_followed() {
        let outside = tempfile::tempdir().unwrap();
        fs::write(outside.path().join("secret"), "secret").unwrap();
        let dir = tempfile::tempdir().unwrap().keep();
        let jail = Jail { root: dir.clone(), dir };
        std::os::unix::fs::symlink(outside.path().join("secret"), jail.root.join("state")).unwrap();
        assert!(jail.take("state").is_err());
    }
}
