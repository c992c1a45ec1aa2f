//! A network namespace, held by its descriptor.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};

#[derive(Debug)]
pub struct Namespace(pub OwnedFd);

impl Namespace {
    /// Opens this thread's namespace, which need not be that of the process.
    pub fn current() -> io::Result<Namespace> {
        Ok(Namespace(File::open("/proc/thread-self/ns/net")?.into()))
    }

    pub fn create() -> io::Result<Namespace> {
        let _back = RejoinOnDrop(Namespace::current()?);
        // SAFETY: only unsharing the descriptor table is unsound, and this leaves it shared.
        unsafe { unshare_unsafe(UnshareFlags::NEWNET) }?;
        Namespace::current()
    }

    /// Runs `work` with this thread inside. It must start no thread, which would stay there.
    pub fn enter<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let _back = RejoinOnDrop(Namespace::current()?);
        self.join()?;
        work()
    }

    fn join(&self) -> io::Result<()> {
        Ok(move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Network))?)
    }
}

impl AsFd for Namespace {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

struct RejoinOnDrop(Namespace);

impl Drop for RejoinOnDrop {
    fn drop(&mut self) {
        if let Err(error) = self.0.join() {
            // The thread would go on to open the server's sockets inside a sandbox's network.
            tracing::error!(%error, "cannot leave a sandbox's network namespace");
            std::process::abort();
        }
    }
}

/// Reads a setting of this thread's namespace, named by its path under `/proc/sys/net`.
pub fn setting(name: &str) -> io::Result<String> {
    let value = fs::read_to_string(format!("/proc/sys/net/{name}")).map_err(|e| named(name, e))?;
    Ok(value.trim().to_owned())
}

pub fn set(name: &str, value: &str) -> io::Result<()> {
    fs::write(format!("/proc/sys/net/{name}"), value).map_err(|error| named(name, error))
}

/// Turns IPv6 off for `interface`, or with `default` for the interfaces still to be made.
pub fn disable_ipv6(interface: &str) -> io::Result<()> {
    match set(&format!("ipv6/conf/{interface}/disable_ipv6"), "1") {
        // The kernel has no IPv6.
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    }
}

fn named(name: &str, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("/proc/sys/net/{name}: {error}"))
}
