//! Makes the image's disk the root, as an overlay over the directory that the host shows.
//!
//! The first root then goes, so that no program sees the disks or the changes twice. PID 1 keeps
//! those open, and the agent reaches them through `/proc/1/fd`. gVisor lets any user follow those
//! links, so each leads to a directory that only root may enter.

use std::convert::Infallible;
use std::ffi::CString;
use std::fs::{self, File, FileTimes};
use std::io;
use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use aenv_types::agent::MOST_DRIVES;
use aenv_types::agent::gvisor::{ARGUMENT, CHANGES_DIR, DISK_ROOT, DISKS_DIR};
use rustix::fs::{Mode, OFlags};
use rustix::mount::{MountFlags, UnmountFlags, mount};

use crate::boot::{AGENT_NAME, OWN_DIR, mounts};
use crate::step::{Step, StepError};

/// gVisor ends the guest once nothing uses its first root.
const FIRST_ROOT_FD: usize = 99;
const CHANGES_FD: usize = 100;
const FIRST_DISK_FD: usize = 101;
/// The second argument of PID 1 once it runs in the image.
const ENTERED: &str = "entered";

fn kept(fd: usize) -> PathBuf {
    format!("/proc/1/fd/{fd}").into()
}

/// The files of a disk as they were at the boot. The root disk is number 0.
pub fn original(disk: usize) -> PathBuf {
    kept(FIRST_DISK_FD + disk).join(DISK_ROOT)
}

/// The upper layer of a disk's overlay.
pub fn changed(disk: usize) -> PathBuf {
    kept(CHANGES_FD).join(format!("{disk}/files"))
}

pub fn mount_disk(disk: usize, at: &Path, access: MountFlags) -> io::Result<()> {
    let (lower, upper) = (original(disk), changed(disk));
    let (work, root) = (upper.with_file_name("work"), fs::metadata(&lower)?);
    fs::create_dir_all(&upper).and_then(|()| fs::create_dir_all(&work))?;
    // An overlay's root has the attributes of its upper layer.
    chown(&upper, Some(root.uid()), Some(root.gid()))?;
    fs::set_permissions(&upper, root.permissions())?;
    File::open(&upper)?.set_times(FileTimes::new().set_modified(root.modified()?))?;
    let [lower, upper, work] = [&lower, &upper, &work].map(|path| path.display());
    let options = CString::new(format!("lowerdir={lower},upperdir={upper},workdir={work}"))?;
    Ok(mount("overlay", at, "overlay", access, &*options)?)
}

/// Returns once PID 1 runs in the image.
pub fn enter() -> Result<(), StepError> {
    if std::env::args_os().nth(2).is_none_or(|it| it != ENTERED) {
        match switch()? {}
    }
    for fd in (FIRST_ROOT_FD..=FIRST_DISK_FD + MOST_DRIVES).flat_map(i32::try_from) {
        // SAFETY: it changes only a flag, and fails harmlessly for a disk that is not there.
        unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) };
    }
    Ok(())
}

fn keep(path: &str, number: usize) -> io::Result<()> {
    let opened = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let number = i32::try_from(number).map_err(io::Error::other)?;
    let copy = rustix::io::fcntl_dupfd_cloexec(opened, number)?;
    rustix::io::fcntl_setfd(&copy, rustix::io::FdFlags::empty())?;
    if copy.as_raw_fd() != number {
        return Err(io::ErrorKind::AlreadyExists.into());
    }
    let _ = copy.into_raw_fd();
    Ok(())
}

fn switch() -> Result<Infallible, StepError> {
    keep("/", FIRST_ROOT_FD).step("open the first root")?;
    let closed = fs::set_permissions(CHANGES_DIR, PermissionsExt::from_mode(0o700));
    closed.and_then(|()| keep(CHANGES_DIR, CHANGES_FD)).step("open the place for changes")?;
    let disks = (0..=MOST_DRIVES).map(|disk| (format!("{DISKS_DIR}/{disk}"), FIRST_DISK_FD + disk));
    for (path, number) in disks.take_while(|(path, _)| Path::new(path).exists()) {
        keep(&path, number).step("open a disk")?;
    }
    let image = format!("{CHANGES_DIR}/image");
    let mounted =
        fs::create_dir(&image).and_then(|()| mount_disk(0, image.as_ref(), MountFlags::empty()));
    mounted.step("mount the root disk")?;
    mounts::EARLY.iter().try_for_each(|filesystem| filesystem.mount_below(&image))?;
    // The host's copy is gone after a restore, so this program goes on from one in memory.
    let (own, old) = (format!("{OWN_DIR}/{AGENT_NAME}"), format!("{OWN_DIR}/old"));
    fs::create_dir_all(format!("{image}{old}"))
        .and_then(|()| fs::copy("/proc/self/exe", format!("{image}{own}")))
        .step("copy the agent")?;
    std::env::set_current_dir(&image).step("enter the root disk")?;
    rustix::process::pivot_root(".", format!(".{old}")).step("change the root")?;
    std::env::set_current_dir("/").step("enter the new root")?;
    rustix::mount::unmount(&old, UnmountFlags::DETACH).step("let go of the first root")?;
    fs::remove_dir(old).step("let go of the first root")?;
    Err(Command::new(own).arg0("init").env_clear().args([ARGUMENT, ENTERED]).exec())
        .step("run in the image")
}
