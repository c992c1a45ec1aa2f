//! The guest's account of its CPU, memory and disk.

use std::cell::Cell;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::time::Instant;

use aenv_types::agent::Usage;

use crate::gvisor;

#[derive(Clone, Copy, Default)]
struct Ticks {
    busy: u64,
    total: u64,
}

pub struct Meter {
    stat: File,
    born: Instant,
    last: Cell<Ticks>,
}

impl Meter {
    pub fn new() -> io::Result<Self> {
        Ok(Self { stat: File::open("/proc/stat")?, born: Instant::now(), last: Cell::default() })
    }

    pub fn restart(&self) {
        // Counting them is slow under gVisor, so there the first share is that since the boot.
        if !gvisor::is_kernel() {
            self.last.set(self.ticks().unwrap_or_default());
        }
    }

    /// The share of CPU is for the time since the last call or restart.
    pub fn measure(&self) -> io::Result<Usage> {
        let now = self.ticks()?;
        let last = self.last.replace(now);
        let total = now.total.saturating_sub(last.total).max(1);
        let busy = now.busy.saturating_sub(last.busy).min(total);
        let meminfo = fs::read_to_string("/proc/meminfo")?;
        let bytes = |name: &str| {
            let line = meminfo.lines().find_map(|line| line.strip_prefix(name));
            line.and_then(|line| line.split_whitespace().next()?.parse().ok()).unwrap_or(0u64) << 10
        };
        let disk = rustix::fs::statvfs("/")?;
        Ok(Usage {
            cpu_percent: busy as f32 / total as f32 * 100.0,
            memory_used: bytes("MemTotal:").saturating_sub(bytes("MemAvailable:")),
            memory_cache: bytes("Cached:"),
            memory_total: bytes("MemTotal:"),
            disk_used: disk.f_blocks.saturating_sub(disk.f_bfree) * disk.f_frsize,
            disk_total: disk.f_blocks * disk.f_frsize,
        })
    }

    /// The first line has user, nice, system, idle, iowait, irq, softirq and steal.
    fn ticks(&self) -> io::Result<Ticks> {
        if gvisor::is_kernel() {
            // Its `/proc/stat` is all zeros.
            let cpus = std::thread::available_parallelism()?.get() as u64;
            let total = self.born.elapsed().as_millis().try_into().unwrap_or(0_u64) / 10 * cpus;
            return Ok(Ticks {
                busy: gvisor::every_process().iter().map(|it| it.ticks).sum(),
                total,
            });
        }
        let mut text = [0; 256];
        let size = self.stat.read_at(&mut text, 0)?;
        let fields = str::from_utf8(&text[..size]).unwrap_or_default().split_ascii_whitespace();
        let mut ticks = Ticks::default();
        for (index, field) in fields.skip(1).take(8).enumerate() {
            let count = field.parse().unwrap_or(0);
            ticks.total += count;
            ticks.busy += if matches!(index, 3 | 4) { 0 } else { count };
        }
        Ok(ticks)
    }
}
