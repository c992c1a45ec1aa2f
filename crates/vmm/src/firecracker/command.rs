//! Starting Firecracker with its files in its jail. Their names are part of every saved state.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use rustix::mount::{MountFlags, MountPropagationFlags};
use rustix::thread::UnshareFlags;
use tokio::process::Command;

use super::Firecracker;
use crate::jail::Jail;
use crate::{Process, Spec, StartError};

pub(super) const SOCKET: &str = "api";
pub(super) const DISK: &str = "disk";
pub(super) const MODULES: &str = "modules";
pub(super) const CHANGES: &str = "changes";

const JAIL_ID: &str = "vm";

/// The jailer insists on this layout.
pub(super) fn create_jail(firecracker: &Firecracker, spec: &Spec<'_>) -> Result<Jail, StartError> {
    let program = Path::new(firecracker.binary.file_name().unwrap_or_default());
    spec.jails.create(&program.join(JAIL_ID).join("root")).map_err(StartError::Jail)
}

/// Starts the process, with the files of `spec` and `more` under their names in its root.
pub(super) async fn spawn(
    firecracker: &Firecracker,
    spec: &Spec<'_>,
    jail: Jail,
    more: &[(&str, &Path)],
) -> Result<Process, StartError> {
    let usual = [(DISK, spec.disk), (MODULES, spec.modules), (CHANGES, spec.changes)];
    let files: Vec<_> = usual
        .iter()
        .chain(more)
        .map(|&(name, file)| (file.to_owned(), jail.root.join(name)))
        .collect();
    let mut command = match spec.uid {
        Some(uid) => jailer(firecracker, &jail, uid),
        None => Command::new(&firecracker.binary),
    };
    command.args(["--api-sock", SOCKET]).stdin(Stdio::null());
    let confined = spec.uid.is_some();
    let prepare = move || if confined { bind(&files) } else { link(&files) };
    Process::spawn(command, jail, spec.namespace, prepare).await
}

fn jailer(firecracker: &Firecracker, jail: &Jail, uid: u32) -> Command {
    let mut command = Command::new(&firecracker.jailer);
    command.args(["--id", JAIL_ID, "--uid", &uid.to_string(), "--gid", &uid.to_string()]);
    command.arg("--exec-file").arg(&firecracker.binary);
    command.arg("--chroot-base-dir").arg(&jail.dir).arg("--");
    command
}

/// Mounts each file in a namespace that only the VMM inherits. The host's table stays short,
/// which keeps the jailer quick, and the mounts go when the VMM does.
fn bind(files: &[(PathBuf, PathBuf)]) -> io::Result<()> {
    // SAFETY: the table of file descriptors stays shared, and this thread ends after the spawn.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS | UnshareFlags::FS) }?;
    rustix::mount::mount_change(
        "/",
        MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC,
    )?;
    for (file, place) in files {
        File::create(place)?;
        rustix::mount::mount_bind(file, place)?;
        // The rest are shared, and a write would reach other guests through the page cache.
        if !(place.ends_with(DISK) || place.ends_with(CHANGES)) {
            rustix::mount::mount_remount(place, MountFlags::BIND | MountFlags::RDONLY, "")?;
        }
    }
    Ok(())
}

fn link(files: &[(PathBuf, PathBuf)]) -> io::Result<()> {
    files.iter().try_for_each(|(file, place)| std::os::unix::fs::symlink(file, place))
}
