//! One VMM's directory: its root, and beside that what a later server needs in order to adopt it.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use aenv_types::{MIB, Machine, Platform};
use parking_lot::Mutex;
use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use tokio::net::UnixStream;

use crate::DiskLimit;
use crate::cgroup::{Cgroups, Group};

/// Device state is some tens of KiB. A VMM that its guest has taken over could write any amount.
const MOST_STATE_BYTES: u64 = 16 * MIB;
const CGROUP: &str = "cgroup";
/// A FIFO, so that any server can open it.
pub(crate) const CONSOLE: &str = "console";
pub(crate) const NOTE: &str = "note";
pub(crate) const RECORD: &str = "record.1";

/// Names a VMM for as long as it lives, to any server of its data directory.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct JailId(pub(crate) String);

impl JailId {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// What all jails of a server share.
#[derive(Debug, Default)]
pub(crate) struct JailContext {
    pub cgroups: Option<Cgroups>,
    pub disk_limit: DiskLimit,
    /// The jails of earlier servers, until this one has chosen which to keep.
    pub inherited: Mutex<BTreeSet<JailId>>,
    pub left: AtomicBool,
}

impl JailContext {
    /// Whether a VMM runs on when its handle is dropped.
    pub fn spares(&self, id: &JailId) -> bool {
        self.left.load(Ordering::Relaxed) || self.inherited.lock().contains(id)
    }
}

/// What a later server needs to adopt a VMM. The name of the file [`RECORD`] versions this format.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Record {
    pub platform: Platform,
    pub machine: Machine,
    pub root: PathBuf,
    /// Where QEMU has the guest's memory. Firecracker has none.
    pub memory_address: Option<u64>,
    /// Where gVisor's checkpoints go.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub changes: Option<PathBuf>,
}

/// One VMM's directory. Dropping it removes it, unless the VMM may still be running.
#[derive(Debug)]
pub(crate) struct Jail {
    pub id: JailId,
    /// The directory itself, of which the VMM can reach only `root`.
    pub dir: PathBuf,
    /// The VMM's working directory, and its root when it is confined. The VMM can write here.
    pub root: PathBuf,
    pub context: Arc<JailContext>,
    /// The process is the guest's kernel itself, and the guest's programs run in its descendants.
    pub holds_kernel: bool,
    occupied: AtomicBool,
}

impl Jail {
    pub fn at(dir: PathBuf, root: &Path, id: JailId, context: Arc<JailContext>) -> Self {
        Self {
            id,
            root: dir.join(root),
            dir,
            context,
            holds_kernel: false,
            occupied: AtomicBool::new(false),
        }
    }

    pub fn set_occupied(&self, occupied: bool) {
        self.occupied.store(occupied, Ordering::Relaxed);
    }

    /// Replaces a file beside the root, all at once.
    pub fn keep(&self, name: &str, contents: &[u8]) -> io::Result<()> {
        let next = self.dir.join(format!("{name}.next"));
        let mut options = fs::File::options();
        options
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .open(&next)?
            .write_all(contents)?;
        fs::rename(next, self.dir.join(name))
    }

    pub fn make_cgroup(&self, machine: Machine) -> io::Result<Option<Group>> {
        let Some(cgroups) = &self.context.cgroups else { return Ok(None) };
        let group = cgroups.group(self.id.as_str());
        // Noted first, so that a crash leaves none that the next server cannot find.
        self.keep(CGROUP, &serde_json::to_vec(&group)?)?;
        group.create()?;
        cgroups.limit(&group, machine, self.holds_kernel)?;
        Ok(Some(group))
    }

    pub fn cgroup(&self) -> Option<Group> {
        serde_json::from_slice(&fs::read(self.dir.join(CGROUP)).ok()?).ok()
    }

    /// Removes the VMM's cgroup. It blocks while the kernel is moving a process between groups.
    pub fn remove_cgroup(&self) {
        let Some(group) = self.cgroup() else { return };
        let mut removed = group.remove();
        // A process is reported to have ended a moment before it has left its group.
        for _ in 0..100 {
            if !removed.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::ResourceBusy) {
                break;
            }
            std::thread::sleep(Duration::from_millis(10));
            removed = group.remove();
        }
        if let Err(error) = removed {
            tracing::warn!("cannot remove a VMM's cgroup: {error}");
        }
        let _ = fs::remove_file(self.dir.join(CGROUP));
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
        if *self.occupied.get_mut() {
            return;
        }
        self.remove_cgroup();
        match fs::remove_dir_all(&self.dir) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                tracing::warn!("cannot remove {}: {error}", self.dir.display());
            }
            _ => {}
        }
    }
}

/// A name for `dir/name` that fits a socket address however long `dir` is, while the file is open.
pub(crate) fn short_path(dir: &Path, name: &str) -> io::Result<(File, String)> {
    let dir = File::open(dir)?;
    let path = format!("/proc/self/fd/{}/{name}", dir.as_raw_fd());
    Ok((dir, path))
}

pub(crate) async fn connect(dir: &Path, name: &str) -> io::Result<UnixStream> {
    let (_dir, path) = short_path(dir, name)?;
    UnixStream::connect(path).await
}
