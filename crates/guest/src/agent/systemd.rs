//! Asking PID 1 to become the image's systemd.

use std::fs;
use std::path::Path;

use rustix::process::{Pid, kill_process};

use crate::boot::handover::{CGROUP, REQUEST, SIGNAL};
use crate::step::Step;
use crate::wire::{self, Fault, Request, Result};

pub(super) async fn start(request: Request) -> Result<()> {
    let words: Vec<String> = wire::read_json(request).await?;
    let program = words.first().map_or("", String::as_str);
    let found = fs::canonicalize(program).ok();
    if found.as_deref().and_then(Path::file_name).is_none_or(|name| name != "systemd") {
        let problem = if found.is_some() { "is not systemd" } else { "does not exist" };
        return Err(Fault::invalid(format!("{program} {problem}, and aenv boots no other init")));
    }
    fs::create_dir(CGROUP)
        .and_then(|()| fs::write(format!("{CGROUP}/cgroup.procs"), "0"))
        .and_then(|()| fs::write(REQUEST, wire::to_json(&words)))
        .and_then(|()| Ok(kill_process(Pid::INIT, SIGNAL)?))
        .step("hand over to systemd")
        .map_err(Fault::from)
}
