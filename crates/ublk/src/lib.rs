//! Block devices served from user space, through Linux's ublk driver.
//!
//! A [`Device`] has one queue and one thread, which hands each [`Request`] to a closure. Any thread
//! may answer it. Data moves by `pread` and `pwrite`, so an idle device holds no buffers.
//!
//! This speaks to the driver itself. `libublk` would bring bindgen, libclang and an executor into
//! every build, to wrap eight commands.

mod abi;
mod control;
mod device;
mod queue;
mod request;

use std::io;
use std::path::PathBuf;

pub use device::{Device, Owner, probe, remove_all};
pub use request::{Operation, Request};

/// A device could not be made or removed.
#[derive(Debug, thiserror::Error)]
pub enum UblkError {
    #[error("cannot open {}", path.display())]
    Open { path: PathBuf, source: io::Error },
    #[error("cannot use io_uring")]
    Ring(#[source] io::Error),
    #[error("the ublk driver refuses to {action}")]
    Refused { action: &'static str, source: io::Error },
    #[error("the ublk driver is older than that of Linux 6.5")]
    TooOld,
    #[error("a block device has whole sectors of 512 bytes, so it cannot have {0} bytes")]
    Size(u64),
    #[error("cannot start the device's queue")]
    Queue(#[source] io::Error),
}
