//! Paths inside the image. The kernel resolves them as if the image's root were `/`.

use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::fs::{self, AtFlags, Mode, OFlags, ResolveFlags};
use rustix::io::{Errno, Result};

/// The most directories that a path of 4096 bytes can go through.
pub(super) const MAX_DEPTH: usize = 2048;
const DIRECTORY: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

/// A path from the root with no `.`, `..` or empty part. The root itself is empty.
pub(crate) fn clean(path: &[u8]) -> Vec<u8> {
    let mut parts = Vec::new();
    for part in path.split(|&byte| byte == b'/') {
        match part {
            b"" | b"." => {}
            b".." => drop(parts.pop()),
            _ => parts.push(part),
        }
    }
    parts.join(&b'/')
}

/// A path's directory and its last part.
pub(crate) fn split(path: &[u8]) -> (&[u8], &[u8]) {
    match path.iter().rposition(|&byte| byte == b'/') {
        Some(slash) => (&path[..slash], &path[slash + 1..]),
        None => (&[], path),
    }
}

pub(super) fn open_dir(root: BorrowedFd<'_>, path: &[u8]) -> Result<OwnedFd> {
    let path = if path.is_empty() { b"." } else { path };
    let how = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS | ResolveFlags::NO_XDEV;
    loop {
        match fs::openat2(root, path, DIRECTORY, Mode::empty(), how) {
            // A rename or a mount anywhere on the host makes the kernel doubt a `..`.
            Err(Errno::AGAIN) => {}
            outcome => return outcome,
        }
    }
}

/// Opens the directory `name` itself, never what a link of that name points to.
pub(super) fn open_child(dir: BorrowedFd<'_>, name: &[u8]) -> Result<OwnedFd> {
    fs::openat(dir, name, DIRECTORY | OFlags::NOFOLLOW, Mode::empty())
}

/// Like `mkdir -p`, but it also makes the target of a dangling link on the way.
pub(super) fn make_dirs(root: BorrowedFd<'_>, path: &[u8], depth: usize) -> Result<OwnedFd> {
    match open_dir(root, path) {
        Err(Errno::NOENT) if depth < MAX_DEPTH => {}
        Err(Errno::NOENT) => return Err(Errno::LOOP),
        outcome => return outcome,
    }
    let (above, name) = split(path);
    let parent = make_dirs(root, above, depth + 1)?;
    if !matches!(name, b"" | b"." | b"..") {
        match fs::readlinkat(&parent, name, Vec::new()) {
            Ok(target) => {
                let target = target.as_bytes();
                let from = if target.starts_with(b"/") { &[] } else { above };
                make_dirs(root, &[from, target].join(&b'/'), depth + 1)?;
            }
            Err(Errno::NOENT) => {
                fs::mkdirat(&parent, name, Mode::RWXU)?;
                // Whatever the server's umask, and keeping an inherited set-group-id bit.
                let made = fs::statat(&parent, name, AtFlags::SYMLINK_NOFOLLOW)?.st_mode;
                fs::chmodat(&parent, name, Mode::from_raw_mode(made | 0o755), AtFlags::empty())?;
            }
            // The link that led here needed this very directory, and it has been made since.
            Err(Errno::INVAL) => {}
            Err(error) => return Err(error),
        }
    }
    open_dir(root, path)
}
