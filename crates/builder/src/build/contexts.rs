//! The files that are sent for builds. In a cluster they go to the shared store as they came, so
//! that any node can build with them.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::slice;
use std::sync::Arc;

use aenv_node::{Config, Host};
use aenv_snapshots::Failure;
use aenv_store::Guarded;
use aenv_types::BlobId;

use super::archive::Result;
use super::expiring::Expiring;
use super::{Archive, ArchiveError};

/// A blob starts with this, so that the user's bytes cannot pass for another kind of blob.
const MAGIC: &[u8; 8] = b"aenvctx1";

/// The contexts that were sent for builds.
#[derive(Debug)]
pub struct Contexts {
    pub(crate) host: Arc<Host>,
    /// The archives by their keys, or in a cluster by their blobs' ids.
    pub(crate) uploads: Expiring<String, Arc<Archive>>,
}

impl Contexts {
    /// Whether a context was sent under `key`. Asking keeps it for another hour.
    pub async fn has(&self, key: &str) -> Result<bool> {
        let catalog = &self.host.config.catalog;
        if catalog.node().is_none() {
            return Ok(self.get(key).await?.is_some());
        }
        Ok(catalog.contexts.touch(key).await.map_err(share)?.is_some())
    }

    pub async fn get(&self, key: &str) -> Result<Option<Arc<Archive>>> {
        let (catalog, uploads) = (&self.host.config.catalog, &self.uploads);
        if catalog.node().is_none() {
            return Ok(uploads.touch(&key.to_owned()));
        }
        let Some(blob) = catalog.contexts.touch(key).await.map_err(share)? else { return Ok(None) };
        let _only_reader = self.host.locks.lock_here(blob.as_str()).await;
        if let Some(archive) = uploads.touch(&blob.to_string()) {
            return Ok(Some(archive));
        }
        let archive = Arc::new(self.fetch_context(&blob).await?);
        uploads.insert(blob.into(), Arc::clone(&archive));
        Ok(Some(archive))
    }

    pub async fn add(&self, key: &str, tar: impl Read + Send + 'static) -> Result<()> {
        self.check_room_for_context()?;
        let scratch = self.host.config.scratch.clone();
        let (name, archive) = match self.host.config.catalog.node() {
            None => (key.to_owned(), blocking(move || Archive::read(tar, &scratch)).await?),
            Some(_) => self.store_context(key, tar).await?,
        };
        self.uploads.insert(name, Arc::new(archive));
        Ok(())
    }

    fn check_room_for_context(&self) -> Result<()> {
        self.host.snapshots.stores.check_room().map_err(|full| ArchiveError::Spool(full.into()))
    }

    /// Puts the tar in the shared store, and returns the blob's id with the archive.
    async fn store_context(
        &self,
        key: &str,
        tar: impl Read + Send + 'static,
    ) -> Result<(String, Archive)> {
        let Config { catalog, disks, store, scratch, .. } = &self.host.config;
        let (hold, blob) = (self.host.snapshots.queue.hold(), BlobId::random());
        catalog.holds.hold_blob(&hold.holder, &blob).await.map_err(share)?;
        let (store, scratch, id) = (store.clone(), scratch.clone(), blob.clone());
        let (archive, bytes) = blocking(move || {
            let staged = store.stage().map_err(share)?;
            let copied = staged.file().write_all(MAGIC);
            let mut tar = Copying { from: tar, to: scratch.reserve.guard(staged.file()), copied };
            let archive = Archive::read(&mut tar, &scratch)?;
            tar.copied.map_err(ArchiveError::Spool)?;
            Ok((archive, store.commit(&staged, &id).map_err(share)?.size()))
        })
        .await?;
        disks.upload(slice::from_ref(&blob)).await.map_err(share)?;
        catalog.uploads.add(&blob, bytes).await.map_err(share)?;
        catalog.contexts.add(key, &blob).await.map_err(share)?;
        Ok((blob.into(), archive))
    }

    async fn fetch_context(&self, blob: &BlobId) -> Result<Archive> {
        self.check_room_for_context()?;
        let scratch = self.host.config.scratch.clone();
        let mut copy =
            tempfile::NamedTempFile::new_in(&scratch.dir).map_err(ArchiveError::Spool)?;
        self.host.config.disks.copy_out(blob, copy.path()).await.map_err(share)?;
        copy.seek(SeekFrom::Start(MAGIC.len() as u64)).map_err(ArchiveError::Spool)?;
        blocking(move || Archive::read(copy, &scratch)).await
    }
}

fn share(failure: impl Into<Failure>) -> ArchiveError {
    ArchiveError::Share(failure.into())
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|error| ArchiveError::Spool(error.into()))?
}

/// Writes what is read through it. A failure to write is kept apart, as it is not the tar's fault.
struct Copying<'a, R> {
    from: R,
    to: Guarded<&'a File>,
    copied: io::Result<()>,
}

impl<R: Read> Read for Copying<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.from.read(buffer)?;
        if self.copied.is_ok() {
            self.copied = self.to.write_all(&buffer[..length]);
        }
        Ok(length)
    }
}
