//! Directories that outlive sandboxes. The API reaches them by path, and guests by NFS.
//!
//! Neither is trusted. A path is resolved by the kernel beneath the volume's root, a file handle
//! is signed, and nothing but a regular file or a directory is ever opened for I/O.
//! Calls block unless they say otherwise.

mod content;
mod entry;
mod nfs;
mod path;
mod room;
mod scratch;
#[cfg(test)]
mod tests;
mod volume;

pub use content::{Attributes, ContentError, Upload};
pub use entry::{Entry, Listing};
pub use nfs::{Server, Starved};
pub use path::VolumePath;
pub use volume::{Location, Volume, VolumeError, Volumes};
