//! Which runtime a test's servers get.
//!
//! It is the one in `AENV_RUNTIME`, or else the one that the machine gets by itself.

use std::env;

const VARIABLE: &str = "AENV_RUNTIME";

fn choose(runtime: &str) {
    // SAFETY: each test has a process of its own, and calls this before it starts any thread.
    unsafe { env::set_var(VARIABLE, runtime) };
}

pub(crate) fn chosen() -> String {
    env::var(VARIABLE).unwrap_or_else(|_| "auto".into())
}

/// Runs the test on QEMU where it would otherwise get gVisor, which skips it for `reason`.
/// It must be the test's first call.
pub fn needs_vm(reason: &str) {
    if chosen() == "gvisor" {
        eprintln!("not on gVisor: {reason}");
        choose("qemu");
    }
}

/// For a test of gVisor itself. It must be the test's first call.
pub fn needs_gvisor() {
    choose("gvisor");
}
