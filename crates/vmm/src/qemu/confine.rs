//! QEMU's mount namespace. It needs the host's files in order to start, and loses them before it
//! has a guest.

use std::fs;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::thread::{ThreadNameSpaceType, UnshareFlags};

use crate::Process;
use crate::spawn::{on_own_thread, unshare};

/// Gives this thread a copy of the host's mounts, in which `root` is a mount of its own.
pub(super) fn begin(root: &Path) -> io::Result<()> {
    unshare(UnshareFlags::NEWNS)?;
    let downstream = MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC;
    rustix::mount::mount_change("/", downstream)?;
    rustix::mount::mount_bind(root, root)?;
    let flags = MountFlags::BIND | MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    Ok(rustix::mount::mount_remount(root, flags, "")?)
}

/// Takes every mount but its root from a QEMU that has started.
pub(super) async fn finish(process: &Process, memory: Option<PathBuf>) -> io::Result<()> {
    let (pid, root) = (process.pid(), process.jail.root.clone());
    let vmm = process.handle.try_clone()?;
    let work = move || {
        memory.map_or(Ok(()), |memory| check_memory(pid, &memory))?;
        unshare(UnshareFlags::FS)?;
        rustix::thread::move_into_thread_name_spaces(vmm.as_fd(), ThreadNameSpaceType::MOUNT)?;
        std::env::set_current_dir(root)?;
        rustix::process::pivot_root(".", ".")?;
        Ok(rustix::mount::unmount(".", UnmountFlags::DETACH)?)
    };
    on_own_thread("confine-qemu", work).await?
}

/// A QEMU that opened its memory in a way that `filter` does not know could write to it.
fn check_memory(pid: u32, memory: &Path) -> io::Result<()> {
    let identity = |path: &Path| fs::metadata(path).map(|it| (it.dev(), it.ino()));
    let memory = identity(memory)?;
    let open = fs::read_dir(format!("/proc/{pid}/fd"))?.flatten();
    let holders = open.filter(|it| identity(&it.path()).is_ok_and(|file| file == memory));
    if holders.map(|it| it.file_name()).ne(["0"]) {
        return Err(io::Error::other("this QEMU did not take its memory's file read-only"));
    }
    Ok(())
}
