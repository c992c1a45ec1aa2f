//! The guest's account of its CPU, memory and disk.

use std::cell::Cell;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;

use aenv_types::agent::Usage;

#[derive(Clone, Copy, Default)]
struct Ticks {
    busy: u64,
    total: u64,
}

pub struct Meter {
    stat: File,
    last: Cell<Ticks>,
}

impl Meter {
    pub fn new() -> io::Result<Self> {
        Ok(Self { stat: File::open("/proc/stat")?, last: Cell::default() })
    }

    pub fn restart(&self) {
        self.last.set(self.ticks().unwrap_or_default());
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
