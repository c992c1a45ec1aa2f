//! What a machine needs before it can run sandboxes. Nothing here prints.
#![forbid(unsafe_code)]

mod bundle;
mod checks;
mod distribution;
mod files;
pub mod firecracker;
pub mod gvisor;
pub mod kernel;
pub mod kvm;
pub mod qemu;
pub mod rootfs;
mod tool;

pub use bundle::Bundle;
pub use checks::{Check, Outcome, checks};
pub use distribution::DistributionError;
pub use files::FileError;
pub use kernel::{Kernel, KernelSource};
pub use tool::ToolError;
