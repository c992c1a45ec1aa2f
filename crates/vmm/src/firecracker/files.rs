//! Putting files in a running Firecracker's root. Their names are part of every saved state.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType, Mode};
use rustix::mount::{MountFlags, MoveMountFlags, OpenTreeFlags};
use rustix::thread::{ThreadNameSpaceType, UnshareFlags};

use crate::spawn::{on_own_thread, unshare};
use crate::{Files, Process};

pub(super) const DISK: &str = "disk";
pub(super) const MODULES: &str = "modules";
pub(super) const CHANGES: &str = "changes";

pub(super) fn drive(index: usize) -> String {
    format!("drive{index}")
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
        return all
            .iter()
            .try_for_each(|it| std::os::unix::fs::symlink(&it.file, root.join(&it.name)));
    };
    let vmm = process.handle().try_clone_to_owned()?;
    on_own_thread("give-files", move || mount(&vmm, &root, uid, all)).await?
}

/// Mounts in the VMM's own namespace, which this thread does not leave again. The host's table
/// stays short, which keeps the jailer quick, and the mounts go when the VMM does.
fn mount(vmm: &OwnedFd, root: &Path, uid: u32, files: Vec<Given>) -> io::Result<()> {
    let mut mounts = Vec::new();
    for Given { name, file, shared } in files {
        let (place, metadata) = (root.join(&name), fs::metadata(&file)?);
        if metadata.file_type().is_block_device() {
            rustix::fs::mknodat(
                CWD,
                &place,
                FileType::BlockDevice,
                Mode::RUSR | Mode::WUSR,
                metadata.rdev(),
            )?;
            std::os::unix::fs::chown(place, Some(uid), Some(uid))?;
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
