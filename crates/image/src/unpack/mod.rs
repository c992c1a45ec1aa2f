//! Applying a layer's tar to a directory, as an OCI runtime would.

mod metadata;
mod remove;
mod resolve;
pub(crate) mod sparse;
pub(crate) mod tar;
mod tree;

use std::io::{self, BufRead};
use std::os::fd::BorrowedFd;

pub(crate) use self::resolve::{clean, split};

#[derive(Debug, thiserror::Error)]
pub enum UnpackError {
    #[error("the layer is not a whole, valid tar")]
    Archive(#[source] io::Error),
    #[error("cannot unpack `{}`", path.escape_debug())]
    Entry { path: String, source: io::Error },
}

/// Reads `layer` to its very end. Nothing outside `root` is read or changed.
pub(crate) fn apply(root: BorrowedFd<'_>, layer: impl BufRead) -> Result<(), UnpackError> {
    let failed = |path: &[u8], source| UnpackError::Entry {
        path: format!("/{}", String::from_utf8_lossy(&clean(path))),
        source,
    };
    let mut reader = tar::Reader::new(layer);
    let mut tree = tree::Tree::new(root).map_err(|error| failed(b"", error))?;
    while let Some(entry) = reader.next_entry().map_err(UnpackError::Archive)? {
        tree.add(&entry, &mut reader).map_err(|error| failed(&entry.path, error))?;
    }
    tree.leave().map_err(|error| failed(b"", error))?;
    reader.drain().map_err(UnpackError::Archive)
}

fn invalid(reason: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, reason)
}
