//! What the host's kernel says that a VMM uses. A process that has gone uses nothing.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use aenv_types::PAGE_SIZE;

#[derive(Clone, Debug)]
pub struct Meter {
    pid: u32,
    /// gVisor keeps its guest's memory in one file, and the files that the guest writes in another.
    pub(crate) guest_files: Option<Arc<[PathBuf; 2]>>,
}

impl Meter {
    pub(crate) fn of(pid: u32) -> Self {
        Self { pid, guest_files: None }
    }

    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// The resident memory that it shares with no other guest.
    pub fn private_bytes(&self) -> u64 {
        let text = fs::read_to_string(format!("/proc/{}/statm", self.pid)).unwrap_or_default();
        let pages: Vec<u64> =
            text.split(' ').skip(1).take(2).filter_map(|n| n.parse().ok()).collect();
        let [resident, shared] = pages[..] else { return 0 };
        resident.saturating_sub(shared) * PAGE_SIZE
            + self.guest_files.as_ref().map_or(0, |it| taken(&it[0]))
    }

    /// What its guest has filled of the host's disk. `None` if its writes go to the disk daemon.
    pub fn disk_bytes(&self) -> Option<u64> {
        self.guest_files.as_ref().map(|files| taken(&files[1]))
    }

    /// Whether a signal or a debugger has stopped the process.
    pub fn is_stopped(&self) -> bool {
        matches!(status(&directory(self.pid)).first().map(String::as_str), Some("T" | "t"))
    }

    pub fn processor_time(&self) -> Duration {
        let times =
            self.processes().flat_map(|pid| status(&directory(pid)).into_iter().skip(11).take(4));
        let ticks: u64 = times.filter_map(|ticks| ticks.parse::<u64>().ok()).sum();
        Duration::from_millis(ticks * 1000 / rustix::param::clock_ticks_per_second())
    }

    /// Whether a thread wants a processor or waits for I/O. On a busy host it may get little time.
    pub fn is_working(&self) -> bool {
        let mut all = self.processes().flat_map(threads);
        all.any(|thread| matches!(status(&thread).first().map(String::as_str), Some("R" | "D")))
    }

    fn processes(&self) -> impl Iterator<Item = u32> {
        [self.pid].into_iter().chain(self.guest_files.iter().flat_map(|_| descendants(self.pid)))
    }
}

pub(crate) fn taken(file: &Path) -> u64 {
    fs::metadata(file).map_or(0, |file| file.blocks() * 512)
}

fn directory(pid: u32) -> PathBuf {
    format!("/proc/{pid}").into()
}

/// The fields of `stat` after the name, which may hold anything.
fn status(directory: &Path) -> Vec<String> {
    let stat = fs::read_to_string(directory.join("stat")).unwrap_or_default();
    stat.rsplit(')')
        .next()
        .unwrap_or_default()
        .split_whitespace()
        .take(15)
        .map(str::to_owned)
        .collect()
}

pub(crate) fn threads(pid: u32) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(directory(pid).join("task")).into_iter().flatten().flatten().map(|it| it.path())
}

pub(crate) fn descendants(pid: u32) -> Vec<u32> {
    let lists = threads(pid).flat_map(|thread| fs::read_to_string(thread.join("children")));
    let children =
        lists.flat_map(|list| Vec::from_iter(list.split_whitespace().flat_map(str::parse)));
    children.flat_map(|child| [child].into_iter().chain(descendants(child))).collect()
}
