//! The directory of blobs.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aenv_types::BlobId;

use crate::{Blob, OpenError, Staged, Stamp, StoreError, envelope, staged};

const FORMAT: &str = "1";

/// A store. Its calls block, and any number of threads and processes may share it.
#[derive(Clone, Debug)]
pub struct Store {
    blobs: Arc<Path>,
    staging: Arc<Path>,
}

impl Store {
    /// Opens the store in `dir`, making it if there is none.
    pub fn open(dir: &Path) -> Result<Self, OpenError> {
        let failed = |source| OpenError::Io { dir: dir.to_owned(), source };
        let root = std::path::absolute(dir).map_err(failed)?;
        let store = Self { blobs: root.join("blobs").into(), staging: root.join("staging").into() };
        let found = match fs::read(root.join("version")) {
            Err(error) if error.kind() == ErrorKind::NotFound => store.initialise(&root),
            read => read,
        };
        let found = String::from_utf8_lossy(&found.map_err(failed)?).trim().to_owned();
        if found != FORMAT {
            return Err(OpenError::Version { dir: dir.to_owned(), found, known: FORMAT });
        }
        store.make_directories().map_err(failed)?;
        Ok(store)
    }

    fn make_directories(&self) -> io::Result<()> {
        fs::create_dir_all(self.blobs.parent().unwrap_or(&self.blobs))?;
        let mut builder = DirBuilder::new();
        builder.recursive(true).mode(0o700);
        builder.create(&self.blobs).and_then(|()| builder.create(&self.staging))
    }

    /// Writes the version file unless another process is first, and returns what it holds.
    fn initialise(&self, root: &Path) -> io::Result<Vec<u8>> {
        self.make_directories()?;
        let staged = Staged::create(&self.staging)?;
        writeln!(staged.file(), "{FORMAT}")?;
        staged.file().sync_all()?;
        match fs::hard_link(&staged.path, root.join("version")) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
            _ => File::open(root)?.sync_all()?,
        }
        fs::read(root.join("version"))
    }

    /// Stores a small blob with a checksum, atomically, for [`Store::get`].
    pub fn put(&self, id: &BlobId, bytes: &[u8]) -> Result<(), StoreError> {
        let staged = self.stage()?;
        let written = staged.file().write_all(&envelope::wrap(id, bytes));
        written.map_err(|source| StoreError::Blob { action: "write", id: id.clone(), source })?;
        self.commit(&staged, id).map(drop)
    }

    /// The bytes given to [`Store::put`].
    pub fn get(&self, id: &BlobId) -> Result<Vec<u8>, StoreError> {
        let stored = fs::read(self.path(id)).map_err(|error| self.failure("read", id, error))?;
        envelope::unwrap(id, &stored)
            .map_err(|reason| StoreError::Corrupt { id: id.clone(), reason })
    }

    /// Opens a blob's stored bytes for reading by range.
    pub fn open_blob(&self, id: &BlobId) -> Result<Blob, StoreError> {
        File::open(self.path(id))
            .and_then(|file| Blob::new(id, file))
            .map_err(|error| self.failure("open", id, error))
    }

    /// Whether the blob can be found. [`Store::size`] says why not.
    pub fn contains(&self, id: &BlobId) -> bool {
        self.path(id).exists()
    }

    /// The length of the blob's file.
    pub fn size(&self, id: &BlobId) -> Result<u64, StoreError> {
        Ok(self.stamp(id)?.size)
    }

    pub fn stamp(&self, id: &BlobId) -> Result<Stamp, StoreError> {
        let metadata = fs::metadata(self.path(id));
        Ok(Stamp::of(&metadata.map_err(|error| self.failure("find", id, error))?))
    }

    /// Deletes a blob, if it is there.
    pub fn remove(&self, id: &BlobId) -> Result<(), StoreError> {
        match fs::remove_file(self.path(id)).map_err(|error| self.failure("remove", id, error)) {
            Err(StoreError::Missing(_)) => Ok(()),
            result => result,
        }
    }

    /// Every finished blob, in no particular order.
    pub fn list(&self) -> Result<Vec<BlobId>, StoreError> {
        let failed = |error| StoreError::directory(&self.blobs, error);
        let mut ids = Vec::new();
        for entry in fs::read_dir(&self.blobs).map_err(failed)? {
            let name = entry.map_err(failed)?.file_name();
            ids.extend(name.to_str().and_then(|name| name.parse().ok()));
        }
        Ok(ids)
    }

    /// Makes these blobs survive a loss of power.
    pub fn sync(&self, ids: &[BlobId]) -> Result<(), StoreError> {
        let flush = |path: &Path| File::open(path)?.sync_all();
        for id in ids {
            flush(&self.path(id)).map_err(|error| self.failure("sync", id, error))?;
        }
        flush(&self.blobs).map_err(|error| StoreError::directory(&self.blobs, error))
    }

    /// Starts a blob as an empty file.
    pub fn stage(&self) -> Result<Staged, StoreError> {
        Staged::create(&self.staging).map_err(|error| StoreError::directory(&self.staging, error))
    }

    /// Makes a staged file the blob `id`. After a failure it is still staged, and unchanged.
    pub fn commit(&self, staged: &Staged, id: &BlobId) -> Result<Blob, StoreError> {
        let commit = || {
            // The rename comes last, so that nothing can fail after it.
            let blob = Blob::new(id, staged.file().try_clone()?)?;
            fs::rename(&staged.path, self.path(id))?;
            Ok(blob)
        };
        commit().map_err(|source| match fs::metadata(&self.blobs) {
            Ok(_) => StoreError::Blob { action: "store", id: id.clone(), source },
            Err(error) => StoreError::directory(&self.blobs, error),
        })
    }

    /// Deletes the staged files that dead processes have left.
    pub fn sweep_staging(&self) -> Result<(), StoreError> {
        staged::sweep(&self.staging).map_err(|error| StoreError::directory(&self.staging, error))
    }

    fn path(&self, id: &BlobId) -> PathBuf {
        self.blobs.join(id.as_str())
    }

    /// A blob counts as missing only if its directory is there: otherwise it may come back.
    fn failure(&self, action: &'static str, id: &BlobId, source: io::Error) -> StoreError {
        if source.kind() != ErrorKind::NotFound {
            return StoreError::Blob { action, id: id.clone(), source };
        }
        match fs::metadata(&self.blobs) {
            Ok(_) => StoreError::Missing(id.clone()),
            Err(error) => StoreError::directory(&self.blobs, error),
        }
    }
}
