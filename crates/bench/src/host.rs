//! What the kernel says that processes use. Sizes are in MiB.

use std::fs;
use std::time::Duration;

use aenv_types::Machine;
use anyhow::{Context, Result};

fn mib(text: &str, field: &str) -> Result<f64> {
    let line = text.lines().find_map(|line| line.strip_prefix(field));
    let kib = line.and_then(|line| line.split_whitespace().next()?.parse::<f64>().ok());
    Ok(kib.with_context(|| format!("the kernel does not give {field}"))? / 1024.0)
}

/// Returns the memory that is not in use, not even as a cache.
pub fn free() -> Result<f64> {
    mib(&fs::read_to_string("/proc/meminfo")?, "MemFree:")
}

/// Returns the resident anonymous memory of a process.
pub fn private(pid: u32) -> Result<f64> {
    mib(&fs::read_to_string(format!("/proc/{pid}/status"))?, "RssAnon:")
}

/// The part of a VMM's private memory that is its guest's. It is all of it where the guest's
/// mapping has been cut to pieces, as by Firecracker's balloon.
pub fn private_to_guest(pid: u32, machine: Machine) -> Result<f64> {
    let maps = fs::read_to_string(format!("/proc/{pid}/smaps"))?;
    let is_guest =
        |map: &&str| mib(map, "Size:").is_ok_and(|size| size == f64::from(machine.memory_mib));
    maps.split("VmFlags:").find(is_guest).map_or_else(|| private(pid), |map| mib(map, "Anonymous:"))
}

/// The resident memory that no other process maps, whether it belongs to a file or not.
pub fn unshared(pid: u32) -> Result<f64> {
    let totals = fs::read_to_string(format!("/proc/{pid}/smaps_rollup"))?;
    Ok(mib(&totals, "Private_Clean:")? + mib(&totals, "Private_Dirty:")?)
}

/// The page faults of a process so far: those that found the page in memory, and those that waited
/// for a read.
pub fn page_faults(pid: u32) -> Result<[f64; 2]> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat"))?;
    let fields: Vec<_> = stat.rsplit(')').next().unwrap_or_default().split_whitespace().collect();
    let count = |at: usize| anyhow::Ok(fields.get(at).context("`stat` is too short")?.parse()?);
    Ok([count(7)?, count(9)?])
}

pub fn processor_time(pid: u32) -> Result<Duration> {
    let threads = fs::read_dir(format!("/proc/{pid}/task"))?.flatten();
    let stats =
        threads.filter_map(|thread| fs::read_to_string(thread.path().join("schedstat")).ok());
    let nanos = stats.filter_map(|stat| stat.split(' ').next()?.parse::<u64>().ok());
    Ok(Duration::from_nanos(nanos.sum()))
}

/// The processes that `pid` has started.
pub fn children(pid: u32) -> Result<Vec<u32>> {
    let parent_of = |child: &u32| {
        let status = fs::read_to_string(format!("/proc/{child}/status")).ok()?;
        status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
    };
    let entries = fs::read_dir("/proc")?.flatten();
    let all = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    Ok(all.filter(|child| parent_of(child) == Some(pid)).collect())
}

pub fn is_daemon(pid: u32) -> bool {
    let arguments = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    let mut arguments = arguments.split(|&byte| byte == 0);
    arguments.any(|argument| argument == b"disk-daemon" || argument == b"services-daemon")
}

pub fn mounts() -> Result<usize> {
    Ok(fs::read_to_string("/proc/self/mounts")?.lines().count())
}
