//! The overlaybd formats, layer stacks and the writable top.
//!
//! A blob is `[tar] -> [ZFile] -> LSMT -> virtual disk`. A [`Layer`] reads one, a [`Stack`] reads
//! many through one index, and a [`Disk`] puts a writable top on a stack and seals it into the
//! next layer. Everything blocks, and stored bytes are untrusted.
#![forbid(unsafe_code)]

mod descriptor;
mod disk;
mod error;
mod export;
mod extent;
mod layer;
mod lsmt;
mod range_lock;
mod sector;
mod source;
mod stack;
mod tarball;
mod top;
mod zfile;

pub use descriptor::Descriptor;
pub use disk::Disk;
pub use error::{ExportError, FormatError, SealError};
pub use export::{Merged, export_layer};
pub use extent::Extent;
pub use layer::Layer;
pub use lsmt::{Identity, LsmtWriter, MAX_DISK_SIZE};
pub use sector::{FileSector, PAGE, SECTOR, Sector, is_zero};
pub use source::ReadAt;
pub use stack::Stack;
pub use zfile::{Codec, ZFile, ZFileWriter};
