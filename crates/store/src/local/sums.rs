//! Checksums of a local blob's chunks, in `sums/<id>`: the blob's size, and a CRC for each chunk.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{FileExt, MetadataExt};

use aenv_types::BlobId;

use super::{Local, remove_if_there};
use crate::StoreError;
use crate::chunk::{self, BlobKey, CHUNK, CHUNK_BYTES, Space};
use crate::envelope::Envelope;

impl Local {
    /// The file is not flushed, so one that is torn counts as absent, and is made again.
    fn read_sums(&self, id: &BlobId) -> Result<Option<Vec<u8>>, StoreError> {
        match fs::read(self.sums.join(id.as_str())) {
            Ok(stored) => Ok(Envelope::SUMS.open(id, &stored).ok().map(<[u8]>::to_vec)),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(StoreError::io("check", id, error)),
        }
    }

    /// Hands `take` each chunk and its checksum, and fails at the first that differs from the one
    /// recorded. It returns what there would be to record.
    pub(crate) fn scan(
        &self,
        id: &BlobId,
        file: &File,
        mut take: impl FnMut(&[u8], u32) -> Result<(), StoreError>,
    ) -> Result<Vec<u8>, StoreError> {
        let failed = |error| StoreError::io("read", id, error);
        let (blob, size) = (BlobKey::of(id), file.metadata().map_err(failed)?.len());
        let (recorded, mut sums) = (self.read_sums(id)?, size.to_le_bytes().to_vec());
        let differs = |sums: &[u8], from: usize| {
            recorded.as_ref().is_some_and(|all| all.get(from..sums.len()) != Some(&sums[from..]))
        };
        if differs(&sums, 0) {
            return Err(StoreError::corrupt(id, "it is truncated, or has grown"));
        }
        let mut buffer = vec![0; CHUNK];
        for index in chunk::covering(0, size) {
            let bytes = &mut buffer[..chunk::length(index, size)];
            file.read_exact_at(bytes, index * CHUNK_BYTES).map_err(failed)?;
            let checksum = blob.chunk(Space::Data, index).checksum(bytes);
            sums.extend_from_slice(&checksum.to_le_bytes());
            if differs(&sums, sums.len() - 4) {
                return Err(StoreError::corrupt(id, format!("chunk {index} fails its checksum")));
            }
            take(bytes, checksum)?;
        }
        Ok(sums)
    }

    /// Records the checksums of a blob that has none.
    pub(crate) fn add_sums(&self, id: &BlobId, file: &File) -> Result<(), StoreError> {
        if self.read_sums(id)?.is_some() {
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
