//! A network of the test's own.

use std::cell::OnceCell;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::process::Command;

use rustix::thread::UnshareFlags;

use crate::output_of;

thread_local! {
    /// The namespace that this thread has left.
    static OUTSIDE: OnceCell<File> = const { OnceCell::new() };
}

/// Moves this thread, and all that it starts from now on, to a namespace with only loopback.
pub fn isolate() {
    outside();
}

/// Isolates the thread, and gives a path to the namespace that it was in before.
pub(crate) fn outside() -> String {
    let leave = || {
        let outside = File::open("/proc/thread-self/ns/net").unwrap();
        // SAFETY: the table of file descriptors stays shared.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }.expect("tests need root");
        ip("link set lo up");
        outside
    };
    let descriptor = OUTSIDE.with(|outside| outside.get_or_init(leave).as_raw_fd());
    format!("/proc/{}/fd/{descriptor}", std::process::id())
}

pub(crate) fn ip(arguments: &str) {
    output_of(Command::new("ip").args(arguments.split(' ')));
}
