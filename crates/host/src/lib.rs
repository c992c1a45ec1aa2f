//! What a machine needs before it can run sandboxes. Nothing here prints.
#![forbid(unsafe_code)]

mod distribution;
mod files;
pub mod kernel;
mod tool;

pub use distribution::DistributionError;
pub use files::FileError;
pub use kernel::{Kernel, KernelSource};
pub use tool::ToolError;
