//! A blob as the bytes of a layer.

use std::io;

use aenv_layers::ReadAt;
use aenv_store::Blob;

pub(crate) struct BlobSource(pub(crate) Blob);

impl ReadAt for BlobSource {
    fn size(&self) -> u64 {
        self.0.size()
    }

    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.0.read_exact_at(buffer, offset)
    }
}
