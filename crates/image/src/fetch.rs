//! Getting a layer's bytes into a local file, and checking them.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;
use std::{mem, panic};

use aenv_disks::Scratch;
use aenv_registry::{Client, MAX_DOCUMENT, Repository};
use sha2::{Digest, Sha256};

use crate::{FetchError, Mismatch, digest};

/// How much is hashed at a time, away from the async threads.
const STEP: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LayerInfo {
    /// The digest of the layer as stored, or its diff id where an archive records no other.
    pub digest: String,
    /// The digest of the uncompressed tar, or else `digest` where the image records none.
    pub diff_id: String,
    /// The size of the layer as stored, in bytes.
    pub size: u64,
}

/// A layer whose digest has been checked. Dropping it deletes the file of a download.
#[derive(Debug)]
pub struct FetchedLayer {
    pub(crate) extent: Extent,
    pub(crate) diff_id: Option<String>,
}

impl FetchedLayer {
    /// Copies a layer that is stored uncompressed, and checks that it has not changed. It blocks.
    pub fn copy_to(mut self, mut out: impl Write) -> io::Result<()> {
        let (mut hash, mut buffer) = (Sha256::new(), vec![0; STEP]);
        while let read @ 1.. = self.extent.read(&mut buffer)? {
            hash.update(&buffer[..read]);
            out.write_all(&buffer[..read])?;
        }
        match (self.diff_id, digest::finish(hash)) {
            (Some(expected), actual) if expected != actual => {
                Err(io::Error::other(Mismatch::Digest { expected, actual }))
            }
            _ => Ok(()),
        }
    }
}

/// A range of a file. Reading consumes it, and leaves its clones as they were.
#[derive(Clone, Debug)]
pub(crate) struct Extent {
    file: Arc<File>,
    offset: u64,
    len: u64,
}

impl Extent {
    pub fn open(path: &Path) -> io::Result<Self> {
        // Otherwise a FIFO in a file's place would block for good.
        Self::whole(File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?)
    }

    pub fn whole(file: File) -> io::Result<Self> {
        let meta = file.metadata()?;
        if !meta.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        Ok(Self { file: Arc::new(file), offset: 0, len: meta.len() })
    }

    pub fn part(&self, offset: u64, len: u64) -> io::Result<Self> {
        if offset.checked_add(len).is_none_or(|end| end > self.len) {
            return Err(io::Error::other("it is cut short"));
        }
        Ok(Self { file: Arc::clone(&self.file), offset: self.offset + offset, len })
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn read_document(mut self) -> io::Result<Vec<u8>> {
        if self.len > MAX_DOCUMENT {
            return Err(io::Error::other("it is too large for a manifest or a configuration"));
        }
        let mut bytes = Vec::new();
        self.read_to_end(&mut bytes)?;
        Ok(bytes)
    }
}

impl Read for Extent {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = buffer.len().min(usize::try_from(self.len).unwrap_or(usize::MAX));
        self.file.read_exact_at(&mut buffer[..wanted], self.offset)?;
        self.offset += wanted as u64;
        self.len -= wanted as u64;
        Ok(wanted)
    }
}

pub(crate) async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    joined(tokio::task::spawn_blocking(work)).await
}

/// The result of a task that nothing aborts.
pub(crate) async fn joined<T>(task: tokio::task::JoinHandle<T>) -> T {
    match task.await.map_err(tokio::task::JoinError::try_into_panic) {
        Ok(result) => result,
        Err(Ok(payload)) => panic::resume_unwind(payload),
        // The runtime is shutting down, and drops the caller too.
        Err(Err(_)) => std::future::pending().await,
    }
}

pub(crate) async fn download(
    client: &Client,
    repositories: &[Repository],
    layer: &LayerInfo,
    scratch: &Scratch,
    progress: impl Fn(u64),
) -> Result<Extent, FetchError> {
    let no_room = |source| FetchError::Scratch { dir: scratch.dir.clone(), source };
    let mut spool = (scratch.file().map_err(no_room)?, Sha256::new());
    let failed = |source| FetchError::Download { digest: layer.digest.clone(), source };
    let mut download = client.download(repositories, &layer.digest).map_err(failed)?;
    let (mut received, mut pending) = (0, Vec::new());
    loop {
        let chunk = download.next().await.map_err(failed)?;
        if let Some(chunk) = &chunk {
            received += chunk.len() as u64;
            if received > layer.size {
                return Err(corrupt(layer, Mismatch::Oversize { expected: layer.size }));
            }
            pending.extend_from_slice(chunk);
            progress(received);
        }
        if chunk.is_none() || pending.len() >= STEP {
            let bytes = mem::take(&mut pending);
            let step = blocking(move || {
                spool.1.update(&bytes);
                spool.0.write_all(&bytes).map(|()| spool)
            });
            spool = step.await.map_err(no_room)?;
        }
        if chunk.is_none() {
            check_size(layer, received)?;
            check_digest(layer, spool.1)?;
            return Extent::whole(spool.0.file).map_err(no_room);
        }
    }
}

/// Checks a local layer in place. Should it change afterwards, its diff id will not match.
pub(crate) async fn verify(
    extent: &Extent,
    layer: &LayerInfo,
    progress: impl Fn(u64),
) -> Result<(), FetchError> {
    check_size(layer, extent.len)?;
    let mut state = (extent.clone(), Sha256::new(), vec![0; STEP]);
    while state.0.len > 0 {
        let step = blocking(move || {
            let (rest, hash, buffer) = &mut state;
            let read = rest.read(buffer)?;
            hash.update(&buffer[..read]);
            Ok(state)
        });
        let digest = layer.digest.clone();
        state = step.await.map_err(|source| FetchError::Read { digest, source })?;
        progress(extent.len - state.0.len);
    }
    check_digest(layer, state.1)
}

fn check_size(layer: &LayerInfo, actual: u64) -> Result<(), FetchError> {
    if actual == layer.size {
        return Ok(());
    }
    Err(corrupt(layer, Mismatch::Size { expected: layer.size, actual }))
}

fn check_digest(layer: &LayerInfo, hash: Sha256) -> Result<(), FetchError> {
    let actual = digest::finish(hash);
    if actual == layer.digest {
        return Ok(());
    }
    Err(corrupt(layer, Mismatch::Digest { expected: layer.digest.clone(), actual }))
}

fn corrupt(layer: &LayerInfo, source: Mismatch) -> FetchError {
    FetchError::Corrupt { digest: layer.digest.clone(), source }
}
