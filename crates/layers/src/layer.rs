//! One read-only layer.

use std::{fmt, io};

use crate::source::starts_with;
use crate::{Extent, FormatError, ReadAt, ZFile, lsmt, tarball, zfile};

/// A sealed LSMT, with its index in memory.
pub struct Layer {
    /// The LSMT's bytes, inside any wrappers.
    pub(crate) source: Box<dyn ReadAt>,
    pub(crate) size: u64,
    pub(crate) extents: Vec<Extent>,
}

impl Layer {
    /// Opens an LSMT that is bare or inside a ZFile, a tar or both.
    pub fn open(blob: impl ReadAt + 'static) -> Result<Self, FormatError> {
        let mut source: Box<dyn ReadAt> = Box::new(blob);
        // The other two have free bytes where a tar has its magic, so theirs decide first.
        if !starts_with(&*source, lsmt::MAGIC)? && !starts_with(&*source, zfile::MAGIC)? {
            source = tarball::unwrap(source)?;
        }
        if starts_with(&*source, zfile::MAGIC)? {
            source = Box::new(ZFile::open(source)?);
        }
        let (size, extents) = lsmt::read(&*source)?;
        Ok(Self { source, size, extents })
    }

    /// Passes the errors of later reads through `explain`, as a layer does not know its own name.
    #[must_use]
    pub fn explaining(
        self,
        explain: impl Fn(io::Error) -> io::Error + Send + Sync + 'static,
    ) -> Self {
        Self { source: Box::new(Explained(self.source, explain)), ..self }
    }

    /// The virtual disk's size in bytes, or 0 if the layer leaves that to those below.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// The extents in ascending order, with index entries that continue one another joined.
    pub fn extents(&self) -> &[Extent] {
        &self.extents
    }
}

struct Explained<F>(Box<dyn ReadAt>, F);

impl<F: Fn(io::Error) -> io::Error + Send + Sync> ReadAt for Explained<F> {
    fn size(&self) -> u64 {
        self.0.size()
    }

    fn table_bytes(&self) -> usize {
        self.0.table_bytes()
    }

    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.0.read_exact_at(buffer, offset).map_err(&self.1)
    }
}

impl fmt::Debug for Layer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let extents = self.extents.len();
        f.debug_struct("Layer").field("size", &self.size).field("extents", &extents).finish()
    }
}
