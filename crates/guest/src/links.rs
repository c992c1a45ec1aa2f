//! Following a path as root, without letting a user's symbolic link borrow root's rights.
//!
//! The host may ask for any path. But a user who has put a link on the way there chooses where it
//! leads, so the link counts only if that user could have done the same. Each step is held by a
//! descriptor, so that nothing can be swapped between the check and the act.
#![forbid(unsafe_code)]

use std::ffi::{OsStr, OsString};
use std::fs::{File, Metadata};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags, PROC_SUPER_MAGIC};
use rustix::io::Errno;

use crate::accounts::{Accounts, User};

const MOST_LINKS: u32 = 40;
const READ: u32 = 4;
const WRITE: u32 = 2;
const SEARCH: u32 = 1;
const STICKY: u32 = 0o1000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Act {
    Read,
    /// Write the file, or make it.
    Write,
    /// Make, remove or replace the last name, even if it is a link.
    Rename,
    /// Cover it with a mount.
    Cover,
}

/// Where a path has led.
pub struct Place {
    dir: File,
    name: OsString,
    entry: Option<File>,
}

impl Place {
    /// Returns a path to the last name, for a call that does not follow a link at the end.
    pub fn name(&self) -> PathBuf {
        path_of(&self.dir).join(&self.name)
    }

    /// Returns a path to the very file that was found, even if its name has changed since.
    pub fn found(&self) -> io::Result<PathBuf> {
        Ok(path_of(self.entry.as_ref().ok_or(Errno::NOENT)?))
    }
}

fn path_of(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

fn open(dir: impl rustix::fd::AsFd, name: &OsStr, flags: OFlags) -> rustix::io::Result<File> {
    let flags = flags | OFlags::PATH | OFlags::CLOEXEC;
    rustix::fs::openat(dir, name, flags, Mode::empty()).map(File::from)
}

/// Returns a path's components, last first.
fn names(path: &Path) -> impl Iterator<Item = OsString> {
    path.components().rev().map(|it| it.as_os_str().to_owned())
}

/// Follows an absolute path, and fails if the owner of a link on the way could not do `act` there.
pub fn follow(path: &Path, act: Act, accounts: &Accounts) -> io::Result<Place> {
    if act == Act::Write && path.as_os_str().as_bytes().ends_with(b"/") {
        return Err(Errno::ISDIR.into());
    }
    let mut dir = open(CWD, "/".as_ref(), OFlags::empty())?;
    let mut ahead = Vec::from_iter(names(path));
    let (mut owners, mut links) = (LinkOwners::default(), 0);
    loop {
        let name = ahead.pop().ok_or(Errno::NOENT)?;
        owners.allow(SEARCH, &dir)?;
        let mut entry = match open(&dir, &name, OFlags::NOFOLLOW) {
            Err(Errno::NOENT) if ahead.is_empty() => {
                return owners.admit(Place { dir, name, entry: None }, act);
            }
            opened => opened?,
        };
        let found = entry.metadata()?;
        if found.is_symlink() && (act != Act::Rename || !ahead.is_empty()) {
            links += 1;
            if links > MOST_LINKS {
                return Err(Errno::LOOP.into());
            }
            owners.add(found.uid(), accounts)?;
            // The links in /proc lead to open files and other roots, which their text may not name.
            if rustix::fs::fstatfs(&entry)?.f_type != PROC_SUPER_MAGIC {
                let target = rustix::fs::readlinkat(&entry, c"", Vec::new())?;
                ahead.extend(names(OsStr::from_bytes(target.as_bytes()).as_ref()));
                continue;
            }
            entry = open(&dir, &name, OFlags::empty())?;
        }
        if ahead.is_empty() {
            let name = if name == "/" { ".".into() } else { name };
            return owners.admit(Place { dir, name, entry: Some(entry) }, act);
        }
        dir = entry;
    }
}

pub fn cover<E: Into<io::Error>>(
    path: &str,
    mount: impl FnOnce(&Path) -> Result<(), E>,
) -> io::Result<()> {
    let place = follow(path.as_ref(), Act::Cover, &Accounts::read("/"))?;
    mount(&place.found()?).map_err(Into::into)
}

/// The users, other than root, whose links have been followed.
#[derive(Default)]
struct LinkOwners(Vec<User>);

impl LinkOwners {
    fn add(&mut self, uid: u32, accounts: &Accounts) -> io::Result<()> {
        if uid != 0 {
            let mut user = accounts.find(&uid.to_string()).ok_or(Errno::ACCESS)?;
            // A number without an account runs in root's group only if it is asked to.
            user.groups.retain(|_| user.name.is_some());
            self.0.push(user);
        }
        Ok(())
    }

    fn admit(&self, place: Place, act: Act) -> io::Result<Place> {
        match (act, &place.entry) {
            (Act::Read, None) => {}
            (Act::Read, Some(entry)) => self.allow(READ, entry)?,
            (Act::Write, Some(entry)) => self.allow(WRITE, entry)?,
            (_, None) => self.allow(WRITE, &place.dir)?,
            (Act::Rename | Act::Cover, Some(entry)) => {
                let (dir, entry) = (place.dir.metadata()?, entry.metadata()?);
                let is_inside = place.name != "." && place.name != "..";
                self.require(|user| {
                    let is_guarded = dir.mode() & STICKY != 0 && dir.uid() != user.uid;
                    entry.uid() == user.uid || is_inside && may(user, WRITE, &dir) && !is_guarded
                })?;
            }
        }
        Ok(place)
    }

    fn allow(&self, right: u32, file: &File) -> io::Result<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        let found = file.metadata()?;
        self.require(|user| may(user, right, &found))
    }

    fn require(&self, holds: impl Fn(&User) -> bool) -> io::Result<()> {
        let Some(user) = self.0.iter().find(|user| !holds(user)) else { return Ok(()) };
        let why = format!("a link of user {} leads where that user is not allowed", user.uid);
        Err(io::Error::new(io::ErrorKind::PermissionDenied, why))
    }
}

/// An owner could give itself any right.
fn may(user: &User, right: u32, file: &Metadata) -> bool {
    let shift = if user.groups.contains(&file.gid()) { 3 } else { 0 };
    file.uid() == user.uid || file.mode() >> shift & right != 0
}
