//! Describing and listing the files of a volume, and opening them without following symlinks.

use std::ffi::CStr;
use std::fs::{File, Metadata};
use std::io;
use std::os::fd::{AsFd, AsRawFd};

use rustix::fs::{Dir, Mode, OFlags};
use rustix::io::Errno;

use crate::ContentError;

#[derive(Debug)]
pub struct Entry {
    /// The path from the volume's root. Bytes that are not UTF-8 are replaced.
    pub path: String,
    pub metadata: Metadata,
    /// The target, if the file is a symlink.
    pub target: Option<String>,
}

impl Entry {
    pub(crate) fn of(file: &File, path: String) -> io::Result<Self> {
        let metadata = file.metadata()?;
        let target = metadata.is_symlink().then(|| rustix::fs::readlinkat(file, c"", Vec::new()));
        let target = target.transpose()?.map(|target| target.to_string_lossy().into_owned());
        Ok(Self { path, metadata, target })
    }

    pub fn name(&self) -> &str {
        self.path.rsplit('/').next().filter(|name| !name.is_empty()).unwrap_or("/")
    }
}

/// What `dir` holds under `name`, which has no slash and is not `..`. A symlink is not followed.
pub(crate) fn child(dir: impl AsFd, name: &CStr) -> Result<File, Errno> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    rustix::fs::openat(dir, name, flags, Mode::empty()).map(File::from)
}

pub(crate) fn open_dir(dir: &File) -> Result<File, Errno> {
    let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
    rustix::fs::openat(dir, c".", flags, Mode::empty()).map(File::from)
}

/// Names the very inode that `file` is open on, even a symlink, for calls that refuse `O_PATH`.
pub(crate) fn path_of(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

pub(crate) fn is_dots(name: &CStr) -> bool {
    name == c"." || name == c".."
}

/// Walks a tree in no particular order, a directory before what it holds.
#[derive(Debug)]
pub struct Listing {
    open: Vec<(Dir, String)>,
    depth: usize,
}

impl Listing {
    pub(crate) fn new(dir: &File, path: &str, depth: u8) -> Result<Self, Errno> {
        let top = (Dir::new(open_dir(dir)?)?, path.trim_end_matches('/').to_owned());
        Ok(Self { open: vec![top], depth: depth.into() })
    }

    fn advance(&mut self) -> Result<Option<Entry>, ContentError> {
        while let Some((dir, path)) = self.open.last_mut() {
            let Some(found) = dir.next().transpose()? else {
                self.open.pop();
                continue;
            };
            if is_dots(found.file_name()) {
                continue;
            }
            let file = match child(dir.fd()?, found.file_name()) {
                Err(Errno::NOENT) => continue,
                file => file?,
            };
            let path = format!("{path}/{}", found.file_name().to_string_lossy());
            let entry = Entry::of(&file, path)?;
            if entry.metadata.is_dir() && self.open.len() < self.depth {
                self.open.push((Dir::new(open_dir(&file)?)?, entry.path.clone()));
            }
            return Ok(Some(entry));
        }
        Ok(None)
    }
}

impl Iterator for Listing {
    type Item = Result<Entry, ContentError>;

    fn next(&mut self) -> Option<Self::Item> {
        self.advance().transpose()
    }
}
