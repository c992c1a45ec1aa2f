//! A descriptor that the runtime watches.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub type Pollable = AsyncFd<Arc<OwnedFd>>;

pub fn register(fd: Arc<OwnedFd>, interest: Interest) -> io::Result<Pollable> {
    // SAFETY: the `Arc` keeps this one descriptor open, and no caller swaps it for another.
    Ok(unsafe { AsyncFd::register_with_interest(fd, interest) }?)
}
