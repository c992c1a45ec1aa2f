//! A layer's blob as an OCI manifest names it.

use std::collections::BTreeMap;
use std::io;

use sha2::{Digest, Sha256};

use crate::sector::in_memory;
use crate::{FormatError, ReadAt};

const CHUNK: u64 = 1 << 20;

/// A blob's length and digest. The digest is also the layer's `diff_id`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Descriptor {
    pub size: u64,
    /// `sha256:` and 64 hexadecimal digits.
    pub digest: String,
}

impl Descriptor {
    pub const MEDIA_TYPE: &str = "application/vnd.oci.image.layer.v1.tar";

    /// Reads the whole blob.
    pub fn of(blob: &dyn ReadAt) -> io::Result<Self> {
        let size = blob.size();
        let mut hash = Sha256::new();
        let mut buffer = vec![0; in_memory(CHUNK)];
        for offset in (0..size).step_by(buffer.len()) {
            let chunk = &mut buffer[..in_memory(CHUNK.min(size - offset))];
            blob.read_exact_at(chunk, offset)?;
            hash.update(chunk);
        }
        Ok(Self { size, digest: format!("sha256:{}", hex::encode(hash.finalize())) })
    }

    /// Checks that `blob` is the one described.
    pub fn verify(&self, blob: &dyn ReadAt) -> Result<(), FormatError> {
        if blob.size() != self.size {
            return Err(FormatError::Size { expected: self.size, found: blob.size() });
        }
        let found = Self::of(blob)?.digest;
        if found != self.digest {
            return Err(FormatError::Digest { expected: self.digest.clone(), found });
        }
        Ok(())
    }

    /// The annotations that mark a manifest's layer as overlaybd.
    pub fn annotations(&self) -> BTreeMap<String, String> {
        [
            ("blob-digest", self.digest.clone()),
            ("blob-size", self.size.to_string()),
            ("version", "0.1.0".to_owned()),
        ]
        .map(|(key, value)| (format!("containerd.io/snapshot/overlaybd/{key}"), value))
        .into()
    }
}
