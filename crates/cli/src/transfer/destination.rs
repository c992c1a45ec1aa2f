//! The local side of a download, where a guest chooses the names.
//!
//! Everything is made by one name in an open directory, no link is ever followed, and nothing that
//! exists is written to. So whatever a guest lists, nothing outside changes.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{self, AtFlags, Mode, OFlags, RawMode};
use rustix::io::Errno;

const DIRECTORY: OFlags = OFlags::DIRECTORY.union(OFlags::CLOEXEC);
/// Opens a directory that may be written and not read, where the system can.
#[cfg(target_os = "linux")]
const UNREAD: OFlags = OFlags::PATH;
#[cfg(not(target_os = "linux"))]
const UNREAD: OFlags = OFlags::RDONLY;

pub struct Dir {
    fd: OwnedFd,
    path: PathBuf,
    is_new: bool,
}

/// Keeps only the permission bits, so that no copy is set-id or sticky.
fn permissions(mode: u32) -> Mode {
    Mode::from_raw_mode((mode & 0o777) as RawMode)
}

impl Dir {
    /// `path` is the user's, so links in it are followed.
    pub fn open(path: &Path) -> Result<Self> {
        let or_here = if path.as_os_str().is_empty() { Path::new(".") } else { path };
        let fd = fs::open(or_here, DIRECTORY | UNREAD, Mode::empty()).map_err(io::Error::from);
        let fd = fd.with_context(|| format!("cannot open the directory {}", or_here.display()))?;
        Ok(Self { fd, path: path.to_owned(), is_new: false })
    }

    fn make<T>(&self, name: &str, make: impl FnOnce() -> Result<T, Errno>) -> Result<T> {
        let is_name = !["", ".", ".."].contains(&name) && !name.contains(['/', '\0']);
        ensure!(is_name, "the sandbox lists {name:?}, which is not a file's name");
        let made = make().map_err(io::Error::from);
        made.with_context(|| format!("cannot write {}", self.path.join(name).display()))
    }

    /// Opens the subdirectory `name`, after making it if it is missing.
    pub fn dir(&self, name: &str) -> Result<Self> {
        self.make(name, || {
            let made = fs::mkdirat(&self.fd, name, Mode::RWXU);
            let is_new = if made == Err(Errno::EXIST) { false } else { made.map(|()| true)? };
            let fd = fs::openat(&self.fd, name, DIRECTORY | OFlags::NOFOLLOW, Mode::empty())?;
            Ok(Self { fd, path: self.path.join(name), is_new })
        })
    }

    /// Sets the directory's mode, unless the directory was there before.
    pub fn finish(self, mode: u32) -> Result<()> {
        let set = if self.is_new { fs::fchmod(&self.fd, permissions(mode)) } else { Ok(()) };
        set.with_context(|| format!("cannot set the mode of {}", self.path.display()))
    }

    pub fn file<'a>(&'a self, name: &'a str) -> Result<NewFile<'a>> {
        let partial = Partial::new(self, name);
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let open = || fs::openat(&self.fd, &partial.temporary, flags, permissions(0o600));
        Ok(NewFile { file: self.make(name, open)?.into(), partial })
    }

    pub fn link(&self, name: &str, text: &OsStr) -> Result<()> {
        let partial = Partial::new(self, name);
        self.make(name, || fs::symlinkat(text, &self.fd, &partial.temporary))?;
        partial.put_in_place()
    }
}

/// Something under a temporary name, which is removed unless it is put in place.
struct Partial<'a> {
    dir: &'a Dir,
    name: &'a str,
    temporary: String,
}

impl<'a> Partial<'a> {
    fn new(dir: &'a Dir, name: &'a str) -> Self {
        Self { dir, name, temporary: format!(".aenv-{}", aenv_types::random_hex::<8>()) }
    }

    fn put_in_place(self) -> Result<()> {
        let Self { dir, name, temporary } = &self;
        dir.make(name, || fs::renameat(&dir.fd, temporary, &dir.fd, *name))
    }
}

impl Drop for Partial<'_> {
    fn drop(&mut self) {
        let _ = fs::unlinkat(&self.dir.fd, &self.temporary, AtFlags::empty());
    }
}

/// A file that is being written, and gets its name only when it is whole.
pub struct NewFile<'a> {
    file: File,
    partial: Partial<'a>,
}

impl NewFile<'_> {
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let Partial { dir, name, .. } = &self.partial;
        let written = self.file.write_all(bytes);
        written.with_context(|| format!("cannot write {}", dir.path.join(name).display()))
    }

    pub fn finish(self, mode: u32) -> Result<()> {
        self.partial.dir.make(self.partial.name, || fs::fchmod(&self.file, permissions(mode)))?;
        self.partial.put_in_place()
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    fn put(dir: &Dir, name: &str, mode: u32) -> Result<()> {
        let mut file = dir.file(name)?;
        file.write(b"guest")?;
        file.finish(mode)
    }

    #[test]
    fn no_name_and_no_link_leads_outside() {
        let outside = tempfile::tempdir().unwrap();
        let (kept, inside) = (outside.path().join("kept"), outside.path().join("inside"));
        fs::write(&kept, "mine").unwrap();
        let dir = Dir::open(outside.path()).unwrap().dir("inside").unwrap();

        for name in ["", ".", "..", "../kept", "a/b", "a\0", kept.to_str().unwrap()] {
            assert!(put(&dir, name, 0o644).is_err(), "{name}");
            assert!(dir.dir(name).is_err() && dir.link(name, "x".as_ref()).is_err(), "{name}");
        }
        dir.link("up", "..".as_ref()).unwrap();
        assert!(dir.dir("up").is_err());
        dir.link("soft", "../kept".as_ref()).unwrap();
        fs::hard_link(&kept, inside.join("hard")).unwrap();
        put(&dir, "soft", 0o644).and(put(&dir, "hard", 0o644)).unwrap();

        assert_eq!(fs::read(&kept).unwrap(), b"mine");
        assert_eq!(fs::read_dir(outside.path()).unwrap().count(), 2);
        assert_eq!(fs::read_dir(&inside).unwrap().count(), 3);
    }

    #[test]
    fn a_file_is_never_set_uid_and_never_left_half_written() {
        let root = tempfile::tempdir().unwrap();
        let dir = Dir::open(root.path()).unwrap();
        put(&dir, "tool", 0o4755).unwrap();
        dir.file("tool").unwrap().write(b"ha").unwrap();

        let tool = root.path().join("tool");
        assert_eq!(fs::metadata(&tool).unwrap().permissions().mode() & 0o7777, 0o755);
        assert_eq!(fs::read(&tool).unwrap(), b"guest");
        assert_eq!(fs::read_dir(root.path()).unwrap().count(), 1);
    }
}
