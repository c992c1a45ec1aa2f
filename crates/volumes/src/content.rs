//! A volume's files, by path.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;

use aenv_types::{Kind, Refusable};
use rustix::fs::{AtFlags, CWD, Gid, Mode, OFlags, RenameFlags, Uid};
use rustix::io::Errno;

use crate::entry::{open_dir, path_of};
use crate::room::BYTES_PER_NAME;
use crate::scratch::TempPath;
use crate::{Entry, Listing, Volume, VolumePath};

/// The first ordinary user of most images, and the one that E2B's SDKs run commands as.
const USUAL_OWNER: u32 = 1000;

type Result<T> = std::result::Result<T, ContentError>;

#[derive(Debug, thiserror::Error)]
pub enum ContentError {
    #[error("no such file or directory")]
    NotFound,
    #[error("it already exists")]
    Exists,
    #[error("it leads out of the volume")]
    Outside,
    #[error("{0}")]
    Invalid(&'static str),
    #[error("the server's disk is nearly full")]
    NoRoom,
    #[error("the team has used up its quota of stored bytes")]
    OverQuota,
    #[error(transparent)]
    Io(io::Error),
}

impl Refusable for ContentError {
    fn kind(&self) -> Kind {
        match self {
            Self::NotFound => Kind::NotFound,
            Self::Exists => Kind::Conflict,
            Self::Outside | Self::Invalid(_) => Kind::Invalid,
            Self::NoRoom => Kind::Full,
            Self::OverQuota => Kind::OverQuota,
            Self::Io(_) => Kind::Fault,
        }
    }
}

impl From<io::Error> for ContentError {
    fn from(error: io::Error) -> Self {
        match Errno::from_io_error(&error) {
            Some(Errno::NOENT | Errno::NOTDIR) => Self::NotFound,
            Some(Errno::EXIST | Errno::ISDIR) => Self::Exists,
            Some(Errno::LOOP) => Self::Invalid("it goes through too many symlinks"),
            Some(Errno::NAMETOOLONG) => Self::Invalid("a name in it is too long"),
            Some(Errno::NOSPC) => Self::NoRoom,
            Some(Errno::DQUOT) => Self::OverQuota,
            _ => Self::Io(error),
        }
    }
}

impl From<Errno> for ContentError {
    fn from(errno: Errno) -> Self {
        io::Error::from(errno).into()
    }
}

/// A file's owner and mode. An absent field is left as it is, or has its default in a new file.
#[derive(Clone, Copy, Debug, Default)]
pub struct Attributes {
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub mode: Option<u32>,
}

impl Attributes {
    fn check(self) -> Result<()> {
        if self.mode.is_some_and(|mode| mode > 0o7777) {
            return Err(ContentError::Invalid("a mode is at most 0o7777"));
        }
        if [self.uid, self.gid].contains(&Some(u32::MAX)) {
            return Err(ContentError::Invalid("4294967295 is not a uid or a gid"));
        }
        Ok(())
    }

    fn or(self, uid: u32, gid: u32, mode: u32) -> Self {
        let mode = self.mode.or(Some(mode));
        Self { uid: self.uid.or(Some(uid)), gid: self.gid.or(Some(gid)), mode }
    }

    pub(crate) fn apply(self, file: &File) -> io::Result<()> {
        // The owner comes first, as changing it clears setuid.
        if self.uid.is_some() || self.gid.is_some() {
            let uid = self.uid.map(Uid::from_raw_unchecked);
            let gid = self.gid.map(Gid::from_raw_unchecked);
            rustix::fs::chownat(file, c"", uid, gid, AtFlags::EMPTY_PATH)?;
        }
        match self.mode {
            Some(mode) if !file.metadata()?.is_symlink() => {
                Ok(rustix::fs::chmod(path_of(file), Mode::from_raw_mode(mode))?)
            }
            _ => Ok(()),
        }
    }
}

/// A file that appears whole at [`Upload::finish`], or not at all.
#[derive(Debug)]
pub struct Upload {
    file: File,
    staged: TempPath,
    dir: File,
    name: String,
    path: VolumePath,
    attributes: Attributes,
    replace: bool,
}

impl Upload {
    pub fn writer(&self) -> io::Result<File> {
        self.file.try_clone()
    }

    pub fn finish(self) -> Result<Entry> {
        self.attributes.apply(&self.file)?;
        self.file.sync_all()?;
        let flags = if self.replace { RenameFlags::empty() } else { RenameFlags::NOREPLACE };
        rustix::fs::renameat_with(CWD, &self.staged.path, &self.dir, &self.name, flags)?;
        open_dir(&self.dir)?.sync_all()?;
        Ok(Entry::of(&self.file, self.path.to_string())?)
    }
}

impl Volume {
    /// Describes the file at `path`. A symlink is described and not followed.
    pub fn entry(&self, path: &VolumePath) -> Result<Entry> {
        Ok(Entry::of(&self.resolve(path, OFlags::NOFOLLOW)?, path.to_string())?)
    }

    pub fn list(&self, path: &VolumePath, depth: u8) -> Result<Listing> {
        if depth == 0 {
            return Err(ContentError::Invalid("the depth is at least 1"));
        }
        Ok(Listing::new(&self.resolve(path, OFlags::DIRECTORY)?, &path.to_string(), depth)?)
    }

    pub fn read(&self, path: &VolumePath) -> Result<File> {
        let found = self.resolve(path, OFlags::empty())?;
        if !found.metadata()?.is_file() {
            return Err(ContentError::Invalid("it is not a regular file"));
        }
        Ok(File::open(path_of(&found))?)
    }

    /// Starts an upload. `force` makes missing directories, and replaces anything but a directory.
    pub fn upload(&self, path: &VolumePath, wanted: Attributes, force: bool) -> Result<Upload> {
        wanted.check()?;
        let (parent, name) = path.split().ok_or(ContentError::Exists)?;
        if force {
            self.make_missing(&parent, wanted)?;
        }
        let dir = self.resolve(&parent, OFlags::DIRECTORY)?;
        let old = match self.entry(path) {
            Ok(old) if force && !old.metadata.is_dir() => Some(old.metadata),
            Ok(_) => return Err(ContentError::Exists),
            Err(ContentError::NotFound) => None,
            Err(error) => return Err(error),
        };
        let attributes = match old.filter(Metadata::is_file) {
            Some(old) => wanted.or(old.uid(), old.gid(), old.mode() & 0o777),
            None => wanted.or(USUAL_OWNER, USUAL_OWNER, 0o644),
        };
        self.admit(BYTES_PER_NAME)?;
        let staged = self.scratch.temp_path();
        let (file, name) = (File::create_new(&staged.path)?, name.to_owned());
        Ok(Upload { file, staged, dir, name, path: path.clone(), attributes, replace: force })
    }

    /// Makes a directory. `force` makes missing parents, and leaves one that exists as it is.
    pub fn make_dir(&self, path: &VolumePath, wanted: Attributes, force: bool) -> Result<Entry> {
        wanted.check()?;
        if force && let Some((parent, _)) = path.split() {
            self.make_missing(&parent, wanted)?;
        }
        let is_dir = || self.resolve(path, OFlags::DIRECTORY).is_ok();
        match self.make_one(path, wanted) {
            Err(ContentError::Exists) if force && is_dir() => {}
            made => made?,
        }
        self.entry(path)
    }

    fn make_missing(&self, dir: &VolumePath, owner: Attributes) -> Result<()> {
        dir.descent().try_for_each(|step| {
            match self.make_one(&step, Attributes { mode: None, ..owner }) {
                Err(ContentError::Exists) => Ok(()),
                made => made,
            }
        })
    }

    fn make_one(&self, path: &VolumePath, wanted: Attributes) -> Result<()> {
        let (parent, name) = path.split().ok_or(ContentError::Exists)?;
        let parent = open_dir(&self.resolve(&parent, OFlags::DIRECTORY)?)?;
        self.admit(BYTES_PER_NAME)?;
        rustix::fs::mkdirat(&parent, name, Mode::RWXU)?;
        let made = self.resolve(path, OFlags::DIRECTORY | OFlags::NOFOLLOW)?;
        wanted.or(USUAL_OWNER, USUAL_OWNER, 0o755).apply(&made)?;
        Ok(parent.sync_all()?)
    }

    /// Changes the owner and the mode. It follows a symlink, as `chmod` and `chown` do.
    pub fn change(&self, path: &VolumePath, wanted: Attributes) -> Result<Entry> {
        wanted.check()?;
        let file = self.resolve(path, OFlags::empty())?;
        wanted.apply(&file)?;
        Ok(Entry::of(&file, path.to_string())?)
    }

    /// Deletes a file, a symlink itself, or a directory with all that it holds.
    pub fn remove(&self, path: &VolumePath) -> Result<()> {
        let (parent, name) = path.split().ok_or(ContentError::Invalid("it is the root"))?;
        Ok(self.scratch.discard(self.resolve(&parent, OFlags::DIRECTORY)?, name.as_ref())?)
    }
}
