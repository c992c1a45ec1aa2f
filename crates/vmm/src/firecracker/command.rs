//! Starting Firecracker in its jail.

use std::path::Path;
use std::process::Command;

use super::Firecracker;
use super::breakpoint::Breakpoint;
use crate::jail::Jail;
use crate::spawn::Descriptors;
use crate::{Process, Spec, StartError};

pub(super) const SOCKET: &str = "api";
const JAIL_ID: &str = "vm";

pub(super) async fn spawn(
    firecracker: &Firecracker,
    spec: &Spec<'_>,
    with_breakpoint: bool,
) -> Result<(Process, Option<Breakpoint>), StartError> {
    // The jailer insists on this layout.
    let program = Path::new(firecracker.binary.file_name().unwrap_or_default());
    let jail = spec.jails.create(&program.join(JAIL_ID).join("root")).map_err(StartError::Jail)?;
    let mut command = match spec.uid {
        Some(uid) => jailer(firecracker, &jail, uid),
        None => Command::new(&firecracker.binary),
    };
    command.args(["--api-sock", SOCKET]);
    let (give, given) = tokio::sync::oneshot::channel();
    let prepare = move |_: &Jail| {
        if with_breakpoint {
            let _ = give.send(Breakpoint::set()?);
        }
        Ok(Descriptors::default())
    };
    Ok((crate::spawn::spawn(command, jail, spec, prepare).await?, given.await.ok()))
}

fn jailer(firecracker: &Firecracker, jail: &Jail, uid: u32) -> Command {
    let mut command = Command::new(&firecracker.jailer);
    command.args(["--id", JAIL_ID, "--uid", &uid.to_string(), "--gid", &uid.to_string()]);
    command.arg("--exec-file").arg(&firecracker.binary);
    command.arg("--chroot-base-dir").arg(&jail.dir).arg("--");
    command
}
