//! The files that programs expect of a container runtime. `docs/guest.md` lists them.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use aenv_types::network::{GATEWAY_ADDRESS, GUEST_ADDRESS};

use crate::process::PROFILE_SNIPPET;
use crate::step::{Step, StepError};

const HOSTNAME: &str = "sandbox";
const PASSWD: &str =
    "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/nonexistent:/sbin/nologin\n";
const GROUP: &str = "root:x:0:\nnogroup:x:65534:\n";

/// Tries every file, and gives the outcome of each.
pub fn write() -> Vec<Result<(), StepError>> {
    let hosts = format!(
        "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n\
         {GUEST_ADDRESS}\t{HOSTNAME}\n"
    );
    vec![
        rustix::system::sethostname(HOSTNAME.as_bytes()).step("set the host name"),
        if_absent("/tmp", |path| directory(path, 0o1777)),
        if_absent("/run", |path| directory(path, 0o755)),
        if_absent("/etc", |path| directory(path, 0o755)),
        if_absent("/etc/profile.d", |path| directory(path, 0o755)),
        if_absent("/etc/passwd", |path| {
            fs::write(path, PASSWD)?;
            if Path::new("/root").exists() { Ok(()) } else { directory("/root", 0o700) }
        }),
        if_absent("/etc/group", |path| fs::write(path, GROUP)),
        replace("/etc/hostname", &format!("{HOSTNAME}\n")),
        replace("/etc/hosts", &hosts),
        replace("/etc/resolv.conf", &format!("nameserver {GATEWAY_ADDRESS}\n")),
        replace("/etc/profile.d/00-aenv-path.sh", PROFILE_SNIPPET),
        link_mtab(),
    ]
}

fn directory(path: &str, mode: u32) -> io::Result<()> {
    fs::create_dir(path)?;
    fs::set_permissions(path, Permissions::from_mode(mode))
}

fn if_absent(path: &str, make: impl FnOnce(&str) -> io::Result<()>) -> Result<(), StepError> {
    if fs::symlink_metadata(path).is_ok() {
        return Ok(());
    }
    make(path).step(format_args!("make {path}"))
}

/// Never writes through a link: an image's `resolv.conf` often points at a file that is not there.
fn replace(path: &str, text: &str) -> Result<(), StepError> {
    let is_file = fs::symlink_metadata(path).is_ok_and(|found| found.is_file());
    if is_file && fs::read(path).is_ok_and(|found| found == text.as_bytes()) {
        return Ok(());
    }
    // Where this fails for another reason than absence, the write says so.
    let _ = fs::remove_file(path);
    fs::write(path, text).step(format_args!("write {path}"))
}

fn link_mtab() -> Result<(), StepError> {
    let path = Path::new("/etc/mtab");
    if path.is_symlink() {
        return Ok(());
    }
    let _ = fs::remove_file(path);
    symlink("/proc/mounts", path).step("link /etc/mtab")
}
