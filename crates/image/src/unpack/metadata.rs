//! Owners, modes, extended attributes and times.
//!
//! The order matters: a change of owner clears set-id bits and capabilities.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::fs::{self, AtFlags, Gid, Mode, Stat, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::Errno;

use super::invalid;
use super::tar::{Entry, Kind};

/// The most that Linux lists for one file.
const MAX_XATTR_LIST: usize = 64 * 1024;

/// Applies an entry to `name` in `dir`, which is of the entry's kind.
/// With `tainted`, it may have attributes from before or from its directory.
pub(super) fn apply(
    dir: BorrowedFd<'_>,
    name: &[u8],
    entry: &Entry,
    tainted: bool,
) -> io::Result<()> {
    let (uid, gid) = (Uid::from_raw(entry.uid), Gid::from_raw(entry.gid));
    fs::chownat(dir, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)?;
    if !matches!(entry.kind, Kind::Symlink(_)) {
        fs::chmodat(dir, name, Mode::from_raw_mode(entry.mode), AtFlags::empty())?;
    }
    if tainted || !entry.xattrs.is_empty() {
        // Links and devices cannot be opened, and before Linux 6.13 no call takes a directory.
        let path = [format!("/proc/thread-self/fd/{}/", dir.as_raw_fd()).as_bytes(), name].concat();
        if tainted {
            clear_xattrs(&path)?;
        }
        set_xattrs(&path, entry)?;
    }
    let times = Timestamps { last_access: entry.mtime, last_modification: entry.mtime };
    Ok(fs::utimensat(dir, name, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

pub(super) fn restore_times(dir: BorrowedFd<'_>, before: &Stat) -> Result<(), Errno> {
    let last_modification =
        Timespec { tv_sec: before.st_mtime, tv_nsec: before.st_mtime_nsec.cast_signed() };
    let last_access = Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT };
    fs::futimens(dir, &Timestamps { last_access, last_modification })
}

/// Whether what is made in `dir` inherits an ACL.
pub(super) fn has_default_acl(dir: BorrowedFd<'_>) -> bool {
    fs::fgetxattr(dir, "system.posix_acl_default", &mut [0u8; 0]).is_ok()
}

/// Whether an attribute describes the machine that built the image, and not the file.
fn is_builders_own(name: &[u8]) -> bool {
    matches!(name, b"security.selinux" | b"system.nfs4_acl")
        || name.starts_with(b"trusted.overlay.")
}

fn clear_xattrs(path: &[u8]) -> Result<(), Errno> {
    let mut names = vec![0; MAX_XATTR_LIST];
    let len = fs::llistxattr(path, &mut names)?;
    names[..len]
        .split(|&byte| byte == 0)
        .filter(|name| !name.is_empty() && !is_builders_own(name))
        .try_for_each(|name| fs::lremovexattr(path, name))
}

fn set_xattrs(path: &[u8], entry: &Entry) -> io::Result<()> {
    let special = matches!(entry.kind, Kind::Symlink(_) | Kind::Node { .. });
    for (name, value) in entry.xattrs.iter().filter(|(name, _)| !is_builders_own(name)) {
        match fs::lsetxattr(path, &name[..], value, XattrFlags::empty()) {
            // Other systems' attributes, which Linux has no place for. Docker drops them too.
            Ok(()) | Err(Errno::OPNOTSUPP) => {}
            Err(Errno::PERM) if special && name.starts_with(b"user.") => {}
            Err(Errno::NOSPC | Errno::TOOBIG) => {
                return Err(invalid("there is no room for its extended attributes"));
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}
