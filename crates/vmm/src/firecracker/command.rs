//! Firecracker's command line, and its jailer's.

use std::path::{Path, PathBuf};
use std::process::Command;

use super::Firecracker;

pub(super) const SOCKET: &str = "api";
const JAIL_ID: &str = "vm";

/// Returns where in its jail a Firecracker has its root. The jailer insists on this layout.
pub(super) fn root(firecracker: &Firecracker) -> PathBuf {
    Path::new(firecracker.binary.file_name().unwrap_or_default()).join(JAIL_ID).join("root")
}

/// Builds the command, which goes through the jailer if there is a `uid` to confine it to.
pub(super) fn build(firecracker: &Firecracker, jail: &Path, uid: Option<u32>) -> Command {
    let program = if uid.is_some() { &firecracker.jailer } else { &firecracker.binary };
    let mut command = Command::new(program);
    if let Some(uid) = uid {
        command.args(["--id", JAIL_ID, "--uid", &uid.to_string(), "--gid", &uid.to_string()]);
        command.arg("--exec-file").arg(&firecracker.binary);
        command.arg("--chroot-base-dir").arg(jail).arg("--");
    }
    command.args(["--api-sock", SOCKET]);
    command
}
