//! PID 1: turns an image's disk into a running machine, then keeps the agent alive.

mod drives;

pub(crate) mod handover;
pub(crate) mod mounts;
mod network;
mod supervise;

use std::convert::Infallible;
use std::fs;

use rustix::process::{Resource, Rlimit, setrlimit, umask};
use rustix::system::{RebootCommand, reboot, sethostname};

use crate::step::{Step, StepError};
use crate::{additions, console, gvisor, modprobe, sudo};

/// The `argv[0]` under which this binary is the agent.
pub const AGENT_NAME: &str = "aenv-agent";
/// Where this binary stays within reach once the initramfs is gone.
pub(crate) const OWN_DIR: &str = "/dev/.aenv";
const OPEN_FILES: u64 = 1 << 20;

const SYSCTLS: [(&str, &str); 6] = [
    // The agent writes files as root, so a user must not give one of root's a second name.
    ("fs/protected_hardlinks", "1"),
    // Clients name processes by pid, so a pid should not come round again soon.
    ("kernel/pid_max", "4194304"),
    // The kernel sizes these for the guest's memory, which leaves too few for a source tree.
    ("fs/inotify/max_user_instances", "8192"),
    ("fs/inotify/max_user_watches", "524288"),
    ("net/ipv4/ip_unprivileged_port_start", "0"),
    ("net/ipv4/ping_group_range", "0 2147483647"),
];

/// Never returns: when the guest cannot go on, this resets the machine, which ends the VMM.
pub fn run() -> ! {
    let Err(error) = boot();
    console::warn(&format!("fatal: {}", aenv_types::causes(&error)));
    rustix::fs::sync();
    let _ = rustix::termios::tcdrain(std::io::stderr());
    let _ = reboot(RebootCommand::Restart);
    // Linux panics when PID 1 exits, which also resets the machine, and gVisor exits with it.
    std::process::exit(1)
}

fn boot() -> Result<Infallible, StepError> {
    umask(rustix::fs::Mode::from_raw_mode(0o022));
    if gvisor::is_kernel() {
        gvisor::root::enter()?;
        mounts::container()?;
        console::tolerate(sudo::stand_in());
    } else {
        boot_linux()?;
    }
    console::tolerate(sethostname(additions::HOSTNAME.as_bytes()).step("set the host name"));
    raise_limits()?;
    supervise::agent()
}

fn boot_linux() -> Result<(), StepError> {
    mounts::early()?;
    drives::load_boot_modules()?;
    let drives = drives::find()?;
    drives::switch_root(&drives.root)?;
    crate::disks::grow_root(&drives.root)?;
    mounts::container()?;

    if let Some(modules) = &drives.modules {
        console::tolerate(drives::mount_modules(modules));
    }
    sysctl("kernel/modprobe", &format!("{OWN_DIR}/modprobe"))?;
    modprobe::load_virtio_drivers();
    for (name, value) in SYSCTLS {
        console::tolerate(sysctl(name, value));
    }
    network::bring_up()
}

fn sysctl(name: &str, value: &str) -> Result<(), StepError> {
    fs::write(format!("/proc/sys/{name}"), value).step(format_args!("set {name}"))
}

/// Every process inherits these, so starting a command need not set them.
fn raise_limits() -> Result<(), StepError> {
    let files = Rlimit { current: Some(OPEN_FILES), maximum: Some(OPEN_FILES) };
    setrlimit(Resource::Nofile, files).step("raise the limit on open files")?;
    setrlimit(Resource::Nproc, Rlimit { current: None, maximum: None })
        .step("lift the limit on processes")
}
