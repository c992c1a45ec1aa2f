//! Kills the largest process when the guest's memory is used up, as Linux would. gVisor only reports
//! the limit, and the host's own limit would end the whole guest.
#![forbid(unsafe_code)]

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use rustix::process::Signal;

use super::{processes, signal};

/// About as fast as one thread can fill memory.
const BYTES_PER_MILLISECOND: u64 = 1 << 20;
const LEAST_PAUSE: Duration = Duration::from_millis(50);
const MOST_PAUSE: Duration = Duration::from_secs(1);

/// Starts the watch, and returns a log of its kills in the kernel's words.
pub fn watch() -> io::Result<File> {
    let (log, reader) = UnixDatagram::pair()?;
    log.set_nonblocking(true).and(reader.set_nonblocking(true))?;
    std::thread::Builder::new().stack_size(128 << 10).spawn(move || {
        loop {
            // This count is cheap, but has mapped files in it, which Linux would drop.
            let free = Some(rustix::system::sysinfo().freeram)
                .filter(|free| *free > 0)
                .or_else(free_bytes);
            if free == Some(0) {
                kill_largest(&log);
            }
            let pause = Duration::from_millis(free.unwrap_or(0) / BYTES_PER_MILLISECOND);
            std::thread::sleep(pause.clamp(LEAST_PAUSE, MOST_PAUSE));
        }
    })?;
    Ok(OwnedFd::from(reader).into())
}

fn free_bytes() -> Option<u64> {
    let text = fs::read_to_string("/proc/meminfo").ok()?;
    let kib = |name| {
        text.lines().find_map(|line| {
            line.strip_prefix(name)?.split_whitespace().next()?.parse::<u64>().ok()
        })
    };
    Some(kib("MemTotal:")?.saturating_sub(kib("AnonPages:")?) << 10)
}

fn kill_largest(log: &UnixDatagram) {
    let Some(victim) = processes().into_iter().max_by_key(|it| it.resident_pages) else { return };
    let line = format!("Out of memory: Killed process {} ({}) total-vm", victim.pid, victim.name);
    // The log is full only if nobody has asked about any earlier kill.
    let _ = log.send(line.as_bytes());
    signal(victim.pid, Signal::KILL);
    // Its memory takes a while to come free, and must not be charged to the next largest.
    for _ in 0..40 {
        std::thread::sleep(LEAST_PAUSE);
        if free_bytes() != Some(0) {
            return;
        }
    }
}
