//! Applies a tar's entries, one at a time, to the tree that the lower layers left.
//!
//! Only an entry's directory is resolved. Its own name is one component, and never followed.

use std::fs::File;
use std::io::{self, BufRead};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Stat};
use rustix::io::Errno;

use super::remove::Written;
use super::resolve::{self, clean, split};
use super::sparse::Segment;
use super::tar::{Entry, Kind, Reader};
use super::{invalid, metadata};

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..opq";

pub(super) struct Tree<'a> {
    root: BorrowedFd<'a>,
    /// Entries come grouped by directory, so the last one stays open.
    current: Option<Parent>,
    written: Written,
}

struct Parent {
    path: Vec<u8>,
    fd: OwnedFd,
    before: Stat,
    has_default_acl: bool,
}

impl Parent {
    fn new(path: &[u8], fd: OwnedFd) -> io::Result<Self> {
        let (before, has_default_acl) = (fs::fstat(&fd)?, metadata::has_default_acl(fd.as_fd()));
        Ok(Self { path: path.to_vec(), fd, before, has_default_acl })
    }

    /// A directory's time is what its own entry said, whatever is done in it afterwards.
    fn close(self) -> io::Result<()> {
        Ok(metadata::restore_times(self.fd.as_fd(), &self.before)?)
    }
}

impl<'a> Tree<'a> {
    pub fn new(root: BorrowedFd<'a>) -> io::Result<Self> {
        let mut written = Written::default();
        // It belongs to the filesystem, so an opaque root spares it.
        written.insert(fs::fstat(root)?.st_ino, b"lost+found");
        Ok(Self { root, current: None, written })
    }

    pub fn add(&mut self, entry: &Entry, data: &mut Reader<impl BufRead>) -> io::Result<()> {
        let path = clean(&entry.path);
        let (dir, name) = split(&path);
        if name.is_empty() {
            if entry.kind != Kind::Directory {
                return Err(invalid("the root can only be a directory"));
            }
            self.leave()?;
            return metadata::apply(self.root, b".", entry, true);
        }
        if let Some(hidden) = name.strip_prefix(WHITEOUT) {
            return self.white_out(dir, hidden);
        }

        let parent = self.enter(dir)?;
        let fd = parent.fd.as_fd();
        let (mut merged, mut replaced) = (false, false);
        if let Err(error) = self.create(fd, name, entry, data) {
            if error.kind() != io::ErrorKind::AlreadyExists {
                return Err(error);
            }
            let old = fs::statat(fd, name, AtFlags::SYMLINK_NOFOLLOW)?.st_mode;
            merged = entry.kind == Kind::Directory && FileType::from_raw_mode(old).is_dir();
            replaced = !merged;
        }
        if replaced {
            Written::default().remove_rest(fd, name)?;
            self.create(fd, name, entry, data)?;
        }
        // A hard link has its target's metadata, and its own header may be blank.
        if !matches!(entry.kind, Kind::HardLink(_)) {
            metadata::apply(fd, name, entry, merged || parent.has_default_acl)?;
        }
        self.written.insert(parent.before.st_ino, name);
        // What was replaced may have been a link on the way to this very directory.
        if replaced {
            return parent.close();
        }
        self.current = Some(parent);
        Ok(())
    }

    pub fn leave(&mut self) -> io::Result<()> {
        self.current.take().map_or(Ok(()), Parent::close)
    }

    fn enter(&mut self, dir: &[u8]) -> io::Result<Parent> {
        if let Some(parent) = self.current.take_if(|parent| parent.path == dir) {
            return Ok(parent);
        }
        self.leave()?;
        Parent::new(dir, resolve::make_dirs(self.root, dir, 0)?)
    }

    /// A whiteout hides only what lower layers hold, wherever it stands in its own.
    fn white_out(&mut self, dir: &[u8], hidden: &[u8]) -> io::Result<()> {
        if matches!(hidden, b"" | b"." | b"..") {
            return Err(invalid("the whiteout names no file"));
        }
        self.leave()?;
        let parent = match resolve::open_dir(self.root, dir) {
            Err(Errno::NOENT | Errno::NOTDIR) => return Ok(()),
            opened => Parent::new(dir, opened?)?,
        };
        if hidden == OPAQUE {
            self.written.clear_rest(parent.fd.as_fd())?;
        } else {
            self.written.remove_rest(parent.fd.as_fd(), hidden)?;
        }
        parent.close()
    }

    /// Fails, before it reads any data, if the name is taken.
    fn create(
        &self,
        dir: BorrowedFd<'_>,
        name: &[u8],
        entry: &Entry,
        data: &mut Reader<impl BufRead>,
    ) -> io::Result<()> {
        match &entry.kind {
            Kind::File { size, segments } => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                fill(&fs::openat(dir, name, flags, Mode::RUSR)?.into(), *size, segments, data)?;
            }
            Kind::Directory => fs::mkdirat(dir, name, Mode::RWXU)?,
            Kind::Symlink(target) => fs::symlinkat(&target[..], dir, name)?,
            Kind::Node { kind, major, minor } => {
                fs::mknodat(dir, name, *kind, Mode::RUSR, fs::makedev(*major, *minor))?;
            }
            Kind::HardLink(target) => {
                let target = clean(target);
                let (target_dir, target_name) = split(&target);
                let linked = resolve::open_dir(self.root, target_dir)
                    .and_then(|from| fs::linkat(from, target_name, dir, name, AtFlags::empty()));
                if linked == Err(Errno::NOENT) {
                    let target = target.escape_ascii();
                    return Err(invalid(&format!("it links to `/{target}`, which is not there")));
                }
                linked?;
            }
        }
        Ok(())
    }
}

fn fill(
    file: &File,
    size: u64,
    segments: &[Segment],
    data: &mut Reader<impl BufRead>,
) -> io::Result<()> {
    let mut end = 0;
    for segment in segments.iter().filter(|segment| segment.len > 0) {
        end = segment.offset;
        data.copy(segment.len, |bytes| {
            file.write_all_at(bytes, end)?;
            end += bytes.len() as u64;
            Ok(())
        })?;
    }
    if end < size { file.set_len(size) } else { Ok(()) }
}
