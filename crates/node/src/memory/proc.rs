//! What the kernel says of the host.

use std::fs;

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
