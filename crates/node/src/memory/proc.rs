//! What the kernel says of the host and of a VMM. A process that has gone uses nothing.

use std::fs;
use std::time::Duration;

use aenv_types::PAGE_SIZE;

pub(super) fn available_bytes() -> Option<u64> {
    let text = fs::read_to_string("/proc/meminfo").ok()?;
    let line = text.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
    Some(line.split_whitespace().next()?.parse::<u64>().ok()? * 1024)
}

/// How many of the host's threads run or wait for a processor, the caller's among them.
pub(crate) fn runnable_threads() -> usize {
    let text = fs::read_to_string("/proc/loadavg").unwrap_or_default();
    text.split([' ', '/']).nth(3).and_then(|count| count.parse().ok()).unwrap_or(0)
}

/// The process's resident memory that belongs to no file.
pub(crate) fn private_bytes(pid: u32) -> u64 {
    let text = fs::read_to_string(format!("/proc/{pid}/statm")).unwrap_or_default();
    let pages: Vec<u64> = text.split(' ').skip(1).take(2).filter_map(|n| n.parse().ok()).collect();
    let [resident, shared] = pages[..] else { return 0 };
    resident.saturating_sub(shared) * PAGE_SIZE
}

/// The fields after the name, which may hold anything.
fn fields(stat: &str) -> impl Iterator<Item = &str> {
    stat.rsplit(')').next().unwrap_or_default().split_whitespace()
}

/// Whether a signal or a debugger has stopped the process.
pub(crate) fn is_stopped(pid: u32) -> bool {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    matches!(fields(&stat).next(), Some("T" | "t"))
}

pub(super) fn processor_time(pid: u32) -> Duration {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    let ticks: u64 = fields(&stat).skip(11).take(2).filter_map(|n| n.parse::<u64>().ok()).sum();
    Duration::from_millis(ticks * 1000 / rustix::param::clock_ticks_per_second())
}

/// Whether a thread wants a processor or waits for I/O. On a busy host it may get little time.
pub(super) fn is_working(pid: u32) -> bool {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let mut stats =
        threads.filter_map(|thread| fs::read_to_string(thread.path().join("stat")).ok());
    stats.any(|stat| matches!(fields(&stat).next(), Some("R" | "D")))
}
