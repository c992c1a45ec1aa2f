//! The filesystem in memory that holds a directory for each VMM, and outlives the server.
//!
//! Firecracker syncs its state file while the guest is stopped, and its jailer needs device nodes
//! and execution. A tmpfs of our own makes the first free and allows the rest wherever it lies.

use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::{fs, io};

use aenv_types::random_hex;
use rustix::mount::{MountFlags, UnmountFlags};

use crate::jail::{Jail, JailContext, JailId};
use crate::{Cgroups, DiskLimit};

/// The mount that holds every jail of one server. Dropping the last clone unmounts it.
#[derive(Clone, Debug)]
pub struct Jails(Arc<Mount>);

#[derive(Debug)]
struct Mount {
    path: PathBuf,
    context: Arc<JailContext>,
}

impl Jails {
    /// Mounts at `path`, for VMMs that have no limits and that nobody will adopt.
    pub fn mount(path: &Path) -> io::Result<Self> {
        Self::open(path, None, DiskLimit::default())
    }

    /// Mounts at `path`, unless an earlier server has. It ends nothing.
    pub fn open(path: &Path, cgroups: Option<Cgroups>, disk_limit: DiskLimit) -> io::Result<Self> {
        fs::create_dir_all(path)?;
        if fs::metadata(path)?.dev() == fs::metadata(path.join(".."))?.dev() {
            rustix::mount::mount("aenv-jails", path, "tmpfs", MountFlags::NOSUID, c"mode=0700")?;
        }
        let context = JailContext { cgroups, disk_limit, ..JailContext::default() };
        for jail in fs::read_dir(path)? {
            context.inherited.lock().extend(jail?.file_name().into_string().map(JailId));
        }
        Ok(Self(Arc::new(Mount { path: path.canonicalize()?, context: Arc::new(context) })))
    }

    /// Moves the disk daemon into a control group of its own. It blocks for some milliseconds.
    pub fn shelter(&self, pid: u32) -> io::Result<()> {
        self.context().cgroups.as_ref().map_or(Ok(()), |cgroups| cgroups.shelter(pid))
    }

    /// From now on no drop ends a VMM or unmounts, so that the next server can adopt them.
    pub fn leave(&self) {
        self.context().left.store(true, Ordering::Relaxed);
    }

    /// Unmounts even if clones remain, for a server that is about to exit. It removes the control
    /// groups that are empty, so call it again once the disk daemon has gone.
    pub fn unmount(&self) {
        self.0.unmount();
    }

    pub(crate) fn context(&self) -> &JailContext {
        &self.0.context
    }

    /// The directory that has the mount, which is on the host's disk.
    pub(crate) fn scratch(&self) -> PathBuf {
        self.0.path.with_file_name("")
    }

    pub(crate) fn dir(&self, id: &JailId) -> PathBuf {
        self.0.path.join(&id.0)
    }

    /// The jail of this name, whose VMM lives in `root`, a path under it.
    pub(crate) fn jail(&self, id: JailId, root: &Path) -> Jail {
        Jail::at(self.dir(&id), root, id, Arc::clone(&self.0.context))
    }

    pub(crate) fn create(&self, root: &Path) -> io::Result<Jail> {
        let jail = self.jail(JailId(random_hex::<8>()), root);
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&jail.root)?;
        Ok(jail)
    }
}

impl Mount {
    fn unmount(&self) {
        // It fails only if that has been done.
        let _ = rustix::mount::unmount(&self.path, UnmountFlags::DETACH);
        self.context.cgroups.iter().for_each(Cgroups::remove);
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        if !self.context.left.load(Ordering::Relaxed) && self.context.inherited.lock().is_empty() {
            self.unmount();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_left_by_the_vmm_is_not_followed() {
        let outside = tempfile::tempdir().unwrap();
        fs::write(outside.path().join("secret"), "secret").unwrap();
        let dir = tempfile::tempdir().unwrap().keep();
        let jail = Jail::at(dir, Path::new(""), JailId(String::new()), Arc::default());
        std::os::unix::fs::symlink(outside.path().join("secret"), jail.root.join("state")).unwrap();
        assert!(jail.take("state").is_err());
    }
}
