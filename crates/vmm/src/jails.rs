//! The filesystem in memory that holds a directory for each VMM, and outlives the server.
//!
//! Firecracker syncs its state file while the guest is stopped, and its jailer needs device nodes
//! and execution. A tmpfs of our own makes the first free and allows the rest wherever it lies.

use std::collections::BTreeSet;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, io};

use aenv_types::random_hex;
use parking_lot::{Mutex, MutexGuard};
use rustix::mount::{MountFlags, UnmountFlags};
use serde::{Deserialize, Serialize};

use crate::jail::Jail;
use crate::{Cgroups, DiskLimit};

/// Names a VMM for as long as it lives, to any server of its data directory.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct JailId(String);

/// The mount that holds every jail of one server. Dropping the last clone unmounts it.
#[derive(Clone, Debug)]
pub struct Jails(Arc<Mount>);

#[derive(Debug)]
struct Mount {
    path: PathBuf,
    site: Arc<Site>,
}

/// What all jails of a server share.
#[derive(Debug, Default)]
pub(crate) struct Site {
    pub cgroups: Option<Cgroups>,
    pub disk_limit: DiskLimit,
    /// Those of earlier servers, until this one has chosen which to keep.
    inherited: Mutex<BTreeSet<JailId>>,
    left: AtomicBool,
}

impl Site {
    pub fn inherited(&self) -> MutexGuard<'_, BTreeSet<JailId>> {
        self.inherited.lock()
    }

    /// Whether a VMM runs on when its handle is dropped.
    pub fn spares(&self, id: &JailId) -> bool {
        self.left.load(Ordering::Relaxed) || self.inherited().contains(id)
    }
}

impl Jails {
    /// For VMMs that have no limits and that nobody will adopt.
    pub fn mount(path: &Path) -> io::Result<Self> {
        Self::open(path, None, DiskLimit::default())
    }

    /// Mounts at `path`, unless an earlier server has. It ends nothing.
    pub fn open(path: &Path, cgroups: Option<Cgroups>, disk_limit: DiskLimit) -> io::Result<Self> {
        fs::create_dir_all(path)?;
        if fs::metadata(path)?.dev() == fs::metadata(path.join(".."))?.dev() {
            rustix::mount::mount("aenv-jails", path, "tmpfs", MountFlags::NOSUID, c"mode=0700")?;
        }
        let site = Site { cgroups, disk_limit, ..Site::default() };
        for jail in fs::read_dir(path)? {
            site.inherited().extend(jail?.file_name().into_string().map(JailId));
        }
        Ok(Self(Arc::new(Mount { path: path.canonicalize()?, site: Arc::new(site) })))
    }

    /// Moves the disk daemon into a control group of its own. It blocks for some milliseconds.
    pub fn shelter(&self, pid: u32) -> io::Result<()> {
        self.site().cgroups.as_ref().map_or(Ok(()), |cgroups| cgroups.shelter(pid))
    }

    /// From now on no drop ends a VMM or unmounts, so that the next server can adopt them.
    pub fn leave(&self) {
        self.site().left.store(true, Ordering::Relaxed);
    }

    /// For a server that is about to exit, whoever still refers to this. It removes the control
    /// groups that are empty, so call it again once the disk daemon has gone.
    pub fn unmount(&self) {
        self.0.unmount();
    }

    pub(crate) fn site(&self) -> &Site {
        &self.0.site
    }

    pub(crate) fn dir(&self, id: &JailId) -> PathBuf {
        self.0.path.join(&id.0)
    }

    /// The jail of this name, whose VMM lives in `root`, a path under it.
    pub(crate) fn jail(&self, id: JailId, root: &Path) -> Jail {
        Jail::at(self.dir(&id), root, id, Arc::clone(&self.0.site))
    }

    pub(crate) fn create(&self, root: &Path) -> io::Result<Jail> {
        let jail = self.jail(JailId(random_hex::<8>()), root);
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&jail.root)?;
        Ok(jail)
    }
}

impl JailId {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl Mount {
    fn unmount(&self) {
        // It fails only if that has been done.
        let _ = rustix::mount::unmount(&self.path, UnmountFlags::DETACH);
        self.site.cgroups.iter().for_each(Cgroups::remove);
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        if !self.site.left.load(Ordering::Relaxed) && self.site.inherited().is_empty() {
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
