//! Keeps gVisor from spinning.
//!
//! If it finds several processors at its start, its threads wait for one another in busy loops. That
//! takes time from other guests, and makes a guest's own processes slower to start. It has no option
//! for this, so it is started on one processor and then given all.

use std::io;

use rustix::process::{Pid, getpid};
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

use crate::meter::{descendants, threads};

/// Binds this thread, and so the program that it starts, to the processor that it is on.
pub(super) fn narrow() -> io::Result<()> {
    let mut one = CpuSet::new();
    one.set(sched_getcpu());
    Ok(sched_setaffinity(None, &one)?)
}

/// Gives a process and its descendants the processors that the server has.
pub(super) fn widen(pid: u32) -> io::Result<()> {
    let all = sched_getaffinity(Some(getpid()))?;
    // A thread that is still bound may make another meanwhile.
    for _ in 0..2 {
        for thread in [pid].into_iter().chain(descendants(pid)).flat_map(threads) {
            let id = thread.file_name().and_then(|id| Pid::from_raw(id.to_str()?.parse().ok()?));
            // It fails only if the thread has ended.
            let _ = id.map(|id| sched_setaffinity(Some(id), &all));
        }
    }
    Ok(())
}
