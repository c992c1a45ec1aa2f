//! Putting files in a running Firecracker's root. Their names are part of every saved state.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, chown, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType, Mode, OFlags, fcntl_getfl, fcntl_setfl};
use rustix::mount::{MountFlags, MoveMountFlags, OpenTreeFlags};
use rustix::process::{PidfdGetfdFlags, pidfd_getfd};
use rustix::thread::{ThreadNameSpaceType, UnshareFlags};

use crate::spawn::{on_own_thread, unshare};
use crate::{Files, Process};

pub(super) const KERNEL: &str = "kernel";
pub(super) const INITRAMFS: &str = "initramfs";
pub(super) const DISK: &str = "disk";
pub(super) const MODULES: &str = "modules";
pub(super) const CHANGES: &str = "changes";
const DRIVE: &str = "drive";

pub(super) fn drive(index: usize) -> String {
    format!("{DRIVE}{index}")
}

struct Given {
    name: String,
    file: PathBuf,
    /// Other guests have it too, and a write would reach them through the page cache.
    shared: bool,
}

/// Gives `files`, and `shared` read-only. Call it only before the guest has run.
pub(super) async fn give(
    process: &Process,
    uid: Option<u32>,
    files: &Files<'_>,
    shared: &[(&str, &Path)],
) -> io::Result<()> {
    let given =
        |name: &str, file: &Path, shared| Given { name: name.into(), file: file.into(), shared };
    let mut all = vec![
        given(DISK, files.disk, false),
        given(CHANGES, files.changes, false),
        given(MODULES, files.modules, true),
    ];
    all.extend(files.drives.iter().enumerate().map(|(at, file)| given(&drive(at), file, false)));
    all.extend(shared.iter().map(|(name, file)| given(name, file, true)));
    let root = process.jail.root.clone();
    let Some(uid) = uid else {
        return all.iter().try_for_each(|it| symlink(&it.file, root.join(&it.name)));
    };
    let vmm = process.handle.try_clone()?;
    on_own_thread("give-files", move || mount(&vmm, &root, uid, all)).await?
}

/// Sets `O_DIRECT` on the disks that a confined Firecracker has opened, which it has no option for.
///
/// Without the flag, Linux 6.12 makes an io_uring request to a FUSE file on the submitting thread.
/// One read from a slow store would then stop Firecracker's network and API.
pub(super) fn unblock_disks(process: &Process, uid: Option<u32>) -> io::Result<()> {
    if uid.is_none() {
        return Ok(());
    }
    for entry in fs::read_dir(format!("/proc/{}/fd", process.pid()))? {
        let entry = entry?;
        // The process may have closed a descriptor since it was listed.
        let Ok(target) = fs::read_link(entry.path()) else { continue };
        let name = target.to_str().and_then(|it| it.strip_prefix('/')).unwrap_or_default();
        if name != DISK && !name.starts_with(DRIVE) {
            continue;
        }
        let number = entry.file_name().to_string_lossy().parse().map_err(io::Error::other)?;
        let disk = File::from(pidfd_getfd(&process.handle, number, PidfdGetfdFlags::empty())?);
        // Requests to a block device are asynchronous as it is.
        if disk.metadata()?.is_file() {
            fcntl_setfl(&disk, fcntl_getfl(&disk)? | OFlags::DIRECT)?;
        }
    }
    Ok(())
}

/// Mounts in the VMM's own namespace, which this thread does not leave again. The host's table
/// stays short, which keeps the jailer quick, and the mounts go when the VMM does.
fn mount(vmm: &OwnedFd, root: &Path, uid: u32, files: Vec<Given>) -> io::Result<()> {
    let mut mounts = Vec::new();
    for Given { name, file, shared } in files {
        let (place, metadata) = (root.join(&name), fs::metadata(&file)?);
        if metadata.file_type().is_block_device() {
            let mode = Mode::RUSR | Mode::WUSR;
            rustix::fs::mknodat(CWD, &place, FileType::BlockDevice, mode, metadata.rdev())?;
            chown(place, Some(uid), Some(uid))?;
            continue;
        }
        File::create_new(place)?;
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        mounts.push((rustix::mount::open_tree(CWD, &file, flags)?, name, shared));
    }
    unshare(UnshareFlags::FS)?;
    rustix::thread::move_into_thread_name_spaces(vmm.as_fd(), ThreadNameSpaceType::MOUNT)?;
    for (mount, name, shared) in mounts {
        let place = format!("/{name}");
        rustix::mount::move_mount(mount, "", CWD, &place, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
        if shared {
            rustix::mount::mount_remount(place, MountFlags::BIND | MountFlags::RDONLY, "")?;
        }
    }
    Ok(())
}
