//! Checksums of a local blob's chunks, in `sums/<id>`: the blob's size, and a CRC for each chunk.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{FileExt, MetadataExt};

use aenv_types::BlobId;

use super::{Local, remove_if_there};
use crate::chunk::{self, BlobKey, CHUNK, CHUNK_BYTES, Space, in_memory};
use crate::envelope::Envelope;
use crate::{Result, StoreError};

impl Local {
    /// The checksums of a blob whose file has `size` bytes, if they are recorded. Their file is not
    /// flushed, so one that is torn counts as absent, and is made again.
    pub(crate) fn checksums(&self, id: &BlobId, size: u64) -> Result<Option<Vec<u32>>> {
        let stored = match fs::read(self.sums.join(id.as_str())) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            read => read.map_err(|error| StoreError::io("check", id, error))?,
        };
        let Ok(sums) = Envelope::SUMS.open(id, &stored) else { return Ok(None) };
        let sums = sums.strip_prefix(&size.to_le_bytes());
        let sums = sums.filter(|sums| sums.len() as u64 == 4 * size.div_ceil(CHUNK_BYTES));
        let sums = sums.ok_or_else(|| StoreError::corrupt(id, "it is truncated, or has grown"))?;
        Ok(Some(sums.as_chunks().0.iter().map(|sum| u32::from_le_bytes(*sum)).collect()))
    }

    /// Hands `take` each chunk and its checksum, and fails at the first that differs from the one
    /// recorded. It returns what there would be to record.
    pub(crate) fn scan(
        &self,
        id: &BlobId,
        file: &File,
        mut take: impl FnMut(&[u8], u32) -> Result<()>,
    ) -> Result<Vec<u8>> {
        let failed = |error| StoreError::io("read", id, error);
        let (blob, size) = (BlobKey::of(id), file.metadata().map_err(failed)?.len());
        let (recorded, mut sums) = (self.checksums(id, size)?, size.to_le_bytes().to_vec());
        let mut buffer = vec![0; CHUNK];
        for index in chunk::covering(0, size) {
            let bytes = &mut buffer[..chunk::length(index, size)];
            file.read_exact_at(bytes, index * CHUNK_BYTES).map_err(failed)?;
            let checksum = blob.chunk(Space::Data, index).checksum(bytes);
            if recorded.as_ref().is_some_and(|all| all[in_memory(index)] != checksum) {
                return Err(StoreError::chunk(id, index));
            }
            sums.extend_from_slice(&checksum.to_le_bytes());
            take(bytes, checksum)?;
        }
        Ok(sums)
    }

    /// Records the checksums of a blob that has none.
    pub(crate) fn add_sums(&self, id: &BlobId, file: &File) -> Result<()> {
        let metadata = file.metadata().map_err(|error| StoreError::io("check", id, error))?;
        if self.checksums(id, metadata.len())?.is_some() {
            return Ok(());
        }
        let sums = Envelope::SUMS.wrap(id, &self.scan(id, file, |_, _| Ok(()))?);
        let (staged, path) = (self.stage()?, self.sums.join(id.as_str()));
        let written = staged.file().write_all(&sums).and_then(|()| {
            fs::rename(&staged.path, &path)?;
            // The blob may have been removed or replaced meanwhile.
            if file.metadata()?.nlink() == 0 { remove_if_there(&path) } else { Ok(()) }
        });
        written.map_err(|error| StoreError::io("record the checksums of", id, error))
    }
}
