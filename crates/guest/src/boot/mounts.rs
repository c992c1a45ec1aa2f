//! The filesystems and devices that a container runtime provides.

use std::ffi::CStr;
use std::fs::{self, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{PermissionsExt, symlink};

use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use rustix::io::Errno;
use rustix::mount::{
    MountFlags, MountPropagationFlags, UnmountFlags, mount, mount_bind, mount_change, unmount,
};
use rustix::thread::{UnshareFlags, unshare_unsafe};

use super::{AGENT_NAME, OWN_DIR};
use crate::step::{Step, StepError};
use crate::{additions, console};

pub struct Filesystem {
    pub target: &'static str,
    kind: &'static str,
    flags: MountFlags,
    options: &'static CStr,
}

const NO_PROGRAMS: MountFlags = MountFlags::NOSUID.union(MountFlags::NOEXEC);
const UNPRIVILEGED: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);
const INERT: MountFlags = NO_PROGRAMS.union(MountFlags::NODEV);
const PTY_OPTIONS: &CStr = c"gid=5,mode=620,ptmxmode=666";

/// These filesystems are mounted in the initramfs and carried over to the image.
pub const EARLY: [Filesystem; 3] = [
    Filesystem { target: "/dev", kind: "devtmpfs", flags: MountFlags::NOSUID, options: c"" },
    Filesystem { target: "/proc", kind: "proc", flags: INERT, options: c"" },
    Filesystem { target: "/sys", kind: "sysfs", flags: INERT, options: c"" },
];

const REQUIRED: [Filesystem; 2] = [
    Filesystem { target: "/dev/pts", kind: "devpts", flags: NO_PROGRAMS, options: PTY_OPTIONS },
    Filesystem { target: "/dev/shm", kind: "tmpfs", flags: UNPRIVILEGED, options: c"mode=1777" },
];

/// An operator's own kernel may lack these.
const OPTIONAL: [Filesystem; 2] = [
    Filesystem { target: "/dev/mqueue", kind: "mqueue", flags: INERT, options: c"" },
    Filesystem { target: "/sys/fs/cgroup", kind: "cgroup2", flags: INERT, options: c"nsdelegate" },
];

const LINKS: [(&str, &str); 4] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
];

/// Minor numbers and modes of devices whose module loads when they are first opened.
const ON_DEMAND: [(&str, u32, u32); 3] =
    [("/dev/fuse", 229, 0o666), ("/dev/net/tun", 200, 0o666), ("/dev/loop-control", 237, 0o660)];
const MISC_MAJOR: u32 = 10;

impl Filesystem {
    fn mount(&self) -> Result<(), StepError> {
        self.mount_below("")
    }

    pub fn mount_below(&self, root: &str) -> Result<(), StepError> {
        let target = format!("{root}{}", self.target);
        make_mount_point(&target)?;
        mount(self.kind, target, self.kind, self.flags, self.options)
            .step(format_args!("mount {}", self.target))
    }
}

pub fn early() -> Result<(), StepError> {
    EARLY.iter().try_for_each(Filesystem::mount)?;
    let own = format!("{OWN_DIR}/{AGENT_NAME}");
    fs::create_dir(OWN_DIR)
        .and_then(|()| fs::write(&own, ""))
        .and_then(|()| Ok(mount_bind("/init", &own)?))
        .and_then(|()| symlink(AGENT_NAME, format!("{OWN_DIR}/modprobe")))
        .step(format_args!("mount the agent at {own}"))
}

/// Runs `work` on a thread for which nothing is mounted on the image.
pub fn on_image_alone<T: Send>(work: impl FnOnce() -> T + Send) -> std::io::Result<T> {
    let uncover = || {
        // SAFETY: the thread goes on sharing its descriptors.
        unsafe { unshare_unsafe(UnshareFlags::NEWNS | UnshareFlags::FS) }?;
        // A step may have made the mounts shared, and then the other threads would lose them too.
        mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
        EARLY.iter().try_for_each(|early| unmount(early.target, UnmountFlags::DETACH))?;
        Ok(work())
    };
    let joined = std::thread::scope(|scope| scope.spawn(uncover).join());
    joined.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

pub fn container() -> Result<(), StepError> {
    REQUIRED.iter().try_for_each(Filesystem::mount)?;
    // Its `/dev` comes with the links and with the devices that it has.
    if crate::gvisor::is_kernel() {
        return Ok(());
    }
    OPTIONAL.iter().map(Filesystem::mount).for_each(console::tolerate);
    for (link, target) in LINKS {
        symlink(target, link).step(format_args!("make {link}"))?;
    }
    fs::create_dir_all("/dev/net").step("make /dev/net")?;
    for (path, minor, mode) in ON_DEMAND {
        let device = makedev(MISC_MAJOR, minor);
        match mknodat(CWD, path, FileType::CharacterDevice, Mode::empty(), device) {
            Ok(()) | Err(Errno::EXIST) => fs::set_permissions(path, Permissions::from_mode(mode)),
            Err(errno) => Err(errno.into()),
        }
        .step(format_args!("make {path}"))?;
    }
    Ok(())
}

/// Replaces whatever else the image has there: a link would lead out of the image.
pub fn make_mount_point(path: &str) -> Result<(), StepError> {
    match fs::symlink_metadata(path) {
        Ok(found) if found.is_dir() => Ok(()),
        Ok(_) => fs::remove_file(path).and_then(|()| fs::create_dir(path)),
        Err(error) if error.kind() == ErrorKind::NotFound => {
            fs::create_dir(path).and_then(|()| additions::mark(path.as_ref()))
        }
        Err(error) => Err(error),
    }
    .step(format_args!("make the directory {path}"))
}
