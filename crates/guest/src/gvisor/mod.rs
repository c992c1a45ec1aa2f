//! What differs in a guest whose kernel is gVisor.

pub mod changes;
pub mod memory;
pub mod root;

use std::fs;
use std::sync::LazyLock;

use aenv_types::agent::gvisor::ARGUMENT;

/// Whether this process is the PID 1 or the agent of such a guest.
pub fn is_kernel() -> bool {
    static IS: LazyLock<bool> =
        LazyLock::new(|| std::env::args_os().nth(1).is_some_and(|it| it == ARGUMENT));
    *IS
}

/// A process, as `/proc/PID/stat` describes it.
pub struct Status {
    pub pid: u32,
    pub name: String,
    pub state: char,
    pub session: u64,
    /// The CPU time of the process and of the children that it has waited for, in clock ticks.
    pub ticks: u64,
    pub resident_pages: u64,
}

/// Every process but PID 1 and the agent, the oldest first.
pub fn processes() -> Vec<Status> {
    let mut all = every_process();
    all.retain(|it| it.pid != 1 && it.pid != std::process::id());
    all
}

pub fn every_process() -> Vec<Status> {
    let describe = |entry: fs::DirEntry| {
        let pid = entry.file_name().to_str()?.parse().ok()?;
        let stat = fs::read(entry.path().join("stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        let (name, rest) = stat.split_once(" (")?.1.rsplit_once(") ")?;
        let numbers = Vec::from_iter(rest.split(' ').map(|field| field.parse().unwrap_or(0)));
        let (ticks, resident_pages) = (numbers.get(11..15)?.iter().sum(), *numbers.get(21)?);
        let (state, session) = (rest.chars().next()?, numbers[3]);
        Some(Status { pid, name: name.into(), state, session, ticks, resident_pages })
    };
    let mut all =
        Vec::from_iter(fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(describe));
    all.sort_by_key(|it| it.pid);
    all
}

pub fn signal(pid: u32, signal: rustix::process::Signal) {
    // It fails only if the process has gone.
    let _ = rustix::process::Pid::from_raw(pid.cast_signed())
        .map(|pid| rustix::process::kill_process(pid, signal));
}

/// Linux tells a terminal's foreground of a new size. gVisor neither does so nor says who that is.
pub fn announce_resize(session: u32) {
    if is_kernel() {
        let members = processes().into_iter().filter(|it| it.session == u64::from(session));
        members.for_each(|it| signal(it.pid, rustix::process::Signal::WINCH));
    }
}
