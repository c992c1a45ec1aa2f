//! A network of the test's own.

use std::cell::Cell;
use std::process::Command;

use rustix::thread::UnshareFlags;

use crate::output_of;

thread_local! {
    static ISOLATED: Cell<bool> = const { Cell::new(false) };
}

/// Moves this thread, and all that it starts from now on, to a namespace with only loopback.
pub fn isolate() {
    if !ISOLATED.replace(true) {
        // SAFETY: the table of file descriptors stays shared.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }.expect("tests need root");
        ip("link set lo up");
    }
}

pub(crate) fn ip(arguments: &str) {
    output_of(Command::new("ip").args(arguments.split(' ')));
}
