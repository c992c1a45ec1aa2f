//! Which runtime a test's servers get.
//!
//! It is the one in `AENV_RUNTIME`, or else the one that the machine gets by itself.

use std::env;

const VARIABLE: &str = "AENV_RUNTIME";

/// A script for root that crashes the guest's kernel, whether that is Linux or gVisor.
pub const CRASH: &str = "echo c > /proc/sysrq-trigger || kill -9 1";

/// A script whose output tells boots apart. It is the time at which the guest made one of its files.
pub const BOOT: &str = "stat -c %y /dev/.aenv/aenv-agent";

fn choose(runtime: &str) {
    // SAFETY: each test has a process of its own, and calls this before it starts any thread.
    unsafe { env::set_var(VARIABLE, runtime) };
}

pub(crate) fn chosen() -> String {
    let asked = env::var(VARIABLE).ok().filter(|it| it != "auto");
    asked.unwrap_or_else(|| {
        if aenv_setup::kvm::inspect().is_ok() { "auto" } else { "gvisor" }.into()
    })
}

pub fn on_gvisor() -> bool {
    chosen() == "gvisor"
}

/// Runs the test on QEMU where it would otherwise get gVisor, which skips it for `reason`.
/// It must be the test's first call.
pub fn needs_vm(reason: &str) {
    if on_gvisor() {
        eprintln!("not on gVisor: {reason}");
        choose("qemu");
    }
}

/// For a test of gVisor itself. It must be the test's first call.
pub fn needs_gvisor() {
    choose("gvisor");
}
