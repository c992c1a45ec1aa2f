//! The local directory, which several processes share.
//!
//! Finished blobs are the files `blobs/<id>`. They are written in `staging/` and renamed in, so a
//! blob is either whole or absent.

mod descriptors;
mod reader;
mod staged;
mod sums;

use std::fs::{self, DirBuilder, File, Metadata};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use aenv_types::BlobId;

pub(crate) use self::descriptors::BlobFile;
pub(crate) use self::reader::Reader;
pub use self::staged::Staged;
use crate::{OpenError, Result, StoreError};

const FORMAT: &str = "1";

/// Differs once a blob's file has been replaced, cut or written to. Beside a shared store, where a
/// blob stays the same while its file goes, all blobs have the same one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Stamp {
    inode: u64,
    size: u64,
    modified: (i64, i64),
}

impl Stamp {
    pub(crate) fn of(metadata: &Metadata) -> Self {
        let modified = (metadata.mtime(), metadata.mtime_nsec());
        Self { inode: metadata.ino(), size: metadata.len(), modified }
    }
}

#[derive(Debug)]
pub(crate) struct Local {
    pub(crate) root: PathBuf,
    blobs: PathBuf,
    staging: PathBuf,
    sums: PathBuf,
    logins: PathBuf,
}

impl Local {
    pub(crate) fn open(dir: &Path) -> Result<Self, OpenError> {
        let failed = |source| OpenError::Io { dir: dir.to_owned(), source };
        let root = std::path::absolute(dir).map_err(failed)?;
        let [blobs, staging, sums, logins] =
            ["blobs", "staging", "sums", "logins"].map(|name| root.join(name));
        let local = Self { root, blobs, staging, sums, logins };
        let found = match fs::read(local.root.join("version")) {
            Err(error) if error.kind() == ErrorKind::NotFound => local.initialise(),
            read => read,
        };
        let found = String::from_utf8_lossy(&found.map_err(failed)?).trim().to_owned();
        if found != FORMAT {
            return Err(OpenError::Version { dir: dir.to_owned(), found, known: FORMAT });
        }
        local.make_directories().map_err(failed)?;
        Ok(local)
    }

    fn make_directories(&self) -> io::Result<()> {
        fs::create_dir_all(&self.root)?;
        let mut builder = DirBuilder::new();
        builder.recursive(true).mode(0o700);
        let dirs = [&self.blobs, &self.staging, &self.sums, &self.logins];
        dirs.into_iter().try_for_each(|dir| builder.create(dir))
    }

    /// Writes the version file unless another process is first, and returns what it holds.
    fn initialise(&self) -> io::Result<Vec<u8>> {
        self.make_directories()?;
        self.write_once(&self.root.join("version"), format!("{FORMAT}\n").as_bytes())?;
        fs::read(self.root.join("version"))
    }

    pub(crate) fn stage(&self) -> Result<Staged> {
        Staged::create(&self.staging).map_err(|error| StoreError::directory(&self.staging, error))
    }

    pub(crate) fn sweep_staging(&self) -> Result<()> {
        staged::sweep(&self.staging).map_err(|error| StoreError::directory(&self.staging, error))
    }

    pub(crate) fn commit(&self, staged: &Staged, id: &BlobId) -> Result<()> {
        // The rename comes last, so that nothing can fail after it.
        let renamed = remove_if_there(&self.sums.join(id.as_str()))
            .and_then(|()| fs::rename(&staged.path, self.path(id)));
        renamed.map_err(|source| match fs::metadata(&self.blobs) {
            Ok(_) => StoreError::io("store", id, source),
            Err(error) => StoreError::directory(&self.blobs, error),
        })
    }

    /// Makes a small blob, unless it is there already.
    pub(crate) fn create(&self, id: &BlobId, bytes: &[u8]) -> io::Result<()> {
        self.write_once(&self.path(id), bytes)
    }

    fn write_once(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        let staged = Staged::create(&self.staging)?;
        staged.file().write_all(bytes)?;
        staged.file().sync_all()?;
        match fs::hard_link(&staged.path, path) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
            _ => File::open(path.parent().unwrap_or(&self.root))?.sync_all(),
        }
    }

    /// Replaces a small file at once, and so that it survives a loss of power.
    pub(crate) fn replace(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        let staged = Staged::create(&self.staging)?;
        staged.file().write_all(bytes)?;
        staged.file().sync_all()?;
        fs::rename(&staged.path, path)?;
        File::open(path.parent().unwrap_or(&self.root))?.sync_all()
    }

    /// The file that says how to reach what a link stands for.
    pub(crate) fn login(&self, id: &BlobId) -> PathBuf {
        self.logins.join(id.as_str())
    }

    pub(crate) fn file(&self, id: &BlobId) -> Result<File> {
        File::open(self.path(id)).map_err(|error| self.failure("open", id, error))
    }

    pub(crate) fn metadata(&self, id: &BlobId) -> Result<Metadata> {
        fs::metadata(self.path(id)).map_err(|error| self.failure("find", id, error))
    }

    /// Deletes a blob's file, if it is there, and its checksums.
    pub(crate) fn remove(&self, id: &BlobId) -> Result<()> {
        let removed = remove_if_there(&self.sums.join(id.as_str()))
            .and_then(|()| fs::remove_file(self.path(id)));
        match removed.map_err(|error| self.failure("remove", id, error)) {
            Err(StoreError::Missing(_)) => Ok(()),
            result => result,
        }
    }

    pub(crate) fn remove_login(&self, id: &BlobId) -> Result<()> {
        remove_if_there(&self.login(id)).map_err(|error| StoreError::io("remove", id, error))
    }

    pub(crate) fn list(&self) -> Result<Vec<BlobId>> {
        list(&self.blobs)
    }

    pub(crate) fn list_logins(&self) -> Result<Vec<BlobId>> {
        list(&self.logins)
    }

    /// Makes the blobs' names survive a loss of power.
    pub(crate) fn sync_names(&self) -> Result<()> {
        let synced = File::open(&self.blobs).and_then(|dir| dir.sync_all());
        synced.map_err(|error| StoreError::directory(&self.blobs, error))
    }

    pub(crate) fn path(&self, id: &BlobId) -> PathBuf {
        self.blobs.join(id.as_str())
    }

    /// A blob counts as missing only if its directory is there: otherwise it may come back.
    fn failure(&self, action: &'static str, id: &BlobId, source: io::Error) -> StoreError {
        if source.kind() != ErrorKind::NotFound {
            return StoreError::io(action, id, source);
        }
        match fs::metadata(&self.blobs) {
            Ok(_) => StoreError::Missing(id.clone()),
            Err(error) => StoreError::directory(&self.blobs, error),
        }
    }
}

fn list(dir: &Path) -> Result<Vec<BlobId>> {
    let failed = |error| StoreError::directory(dir, error);
    let mut ids = Vec::new();
    for entry in fs::read_dir(dir).map_err(failed)? {
        let name = entry.map_err(failed)?.file_name();
        ids.extend(name.to_str().and_then(|name| name.parse().ok()));
    }
    Ok(ids)
}

pub(crate) fn remove_if_there(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}
