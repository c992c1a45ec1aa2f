//! The mount namespace of a VMM that has no jailer of its own. It needs the host's files in order to
//! start, and loses them before it has a guest.

use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::thread::{ThreadNameSpaceType, UnshareFlags};

use crate::Process;
use crate::spawn::{on_own_thread, unshare};

/// Gives this thread a copy of the host's mounts, in which `root` is a mount of its own.
pub(crate) fn begin(root: &Path) -> io::Result<()> {
    unshare(UnshareFlags::NEWNS)?;
    let downstream = MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC;
    rustix::mount::mount_change("/", downstream)?;
    rustix::mount::mount_bind(root, root)?;
    let flags = MountFlags::BIND | MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    Ok(rustix::mount::mount_remount(root, flags, "")?)
}

/// Takes every mount but its root from a VMM that has started, if `check` succeeds.
pub(crate) async fn finish(
    process: &Process,
    check: impl FnOnce() -> io::Result<()> + Send + 'static,
) -> io::Result<()> {
    let (root, vmm) = (process.jail.root.clone(), process.handle.try_clone()?);
    let work = move || {
        check()?;
        unshare(UnshareFlags::FS)?;
        rustix::thread::move_into_thread_name_spaces(vmm.as_fd(), ThreadNameSpaceType::MOUNT)?;
        std::env::set_current_dir(root)?;
        rustix::process::pivot_root(".", ".")?;
        Ok(rustix::mount::unmount(".", UnmountFlags::DETACH)?)
    };
    on_own_thread("confine-vmm", work).await?
}
