//! PID 1 becomes the image's systemd, and leaves a child to keep the agent running.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{fs, io};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open};

use crate::step::{Step, StepError};

/// The agent writes the words of the command here, and sends the signal.
pub const REQUEST: &str = "/dev/.aenv/systemd.json";
/// The agent has its own cgroup, so that no command counts against a unit's limits or ends with it.
pub const CGROUP: &str = "/sys/fs/cgroup/aenv";
pub const SIGNAL: Signal = Signal::USR1;
/// With this variable systemd leaves the clock, the devices and the disks alone, as in a container.
const ENVIRONMENT: (&str, &str) = ("container", "aenv");
/// The two units would wait for somebody at the console.
const ARGUMENTS: [&str; 3] = [
    "--show-status=false",
    "systemd.mask=console-getty.service",
    "systemd.mask=systemd-firstboot.service",
];

/// Has the signal interrupt a wait for children.
pub fn listen() {
    extern "C" fn interrupt(_: libc::c_int) {}
    // SAFETY: all zeros is an action with no flags, and the handler does nothing.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = interrupt as extern "C" fn(_) as libc::sighandler_t;
        libc::sigaction(SIGNAL.as_raw(), &action, std::ptr::null_mut());
    }
}

pub fn requested() -> Option<Vec<String>> {
    let text = fs::read(REQUEST).ok()?;
    fs::remove_file(REQUEST).ok()?;
    serde_json::from_slice(&text).ok().filter(|words: &Vec<_>| !words.is_empty())
}

/// Returns in the child alone, once `agent`, which is systemd's child by then, has died.
pub fn run(words: &[String], agent: Pid) -> Result<(), StepError> {
    let watched = pidfd_open(agent, PidfdFlags::empty()).step("watch the agent")?;
    // SAFETY: this process has one thread.
    match unsafe { libc::fork() } {
        0 => {}
        ..0 => return Err(io::Error::last_os_error()).step("fork"),
        _ => {
            let mut systemd = Command::new(&words[0]);
            let error = systemd.args(ARGUMENTS).args(&words[1..]).envs([ENVIRONMENT]).exec();
            return Err(error).step(format_args!("run {}", words[0]));
        }
    }
    // Only as PID 1 was it safe from the kernel. The agents that it starts take its cgroup.
    let _ = fs::write("/proc/self/oom_score_adj", "-1000");
    let _ = fs::write(format!("{CGROUP}/cgroup.procs"), "0");
    while poll(&mut [PollFd::new(&watched, PollFlags::IN)], None).is_err() {}
    Ok(())
}
