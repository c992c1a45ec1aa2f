//! One static binary that is PID 1, the agent and the kernel's module loader, by the name it is
//! called under.
#![forbid(unsafe_code)]

use std::path::Path;
use std::process::ExitCode;

use aenv_guest::{agent, boot, console, modprobe, sudo};

fn main() -> ExitCode {
    let name = std::env::args_os().next().unwrap_or_default();
    let outcome = match Path::new(&name).file_name().and_then(|name| name.to_str()) {
        Some("init") if std::process::id() == 1 => boot::run(),
        Some(boot::AGENT_NAME) => agent::run().map_err(|error| aenv_types::causes(&error)),
        Some("modprobe") => modprobe::run().map_err(|error| aenv_types::causes(&error)),
        Some("sudo") => return sudo::run(),
        _ => Err("this program runs only as /init of a sandbox's initramfs".to_owned()),
    };
    let Err(cause) = outcome else { return ExitCode::SUCCESS };
    console::warn(&cause);
    ExitCode::FAILURE
}
