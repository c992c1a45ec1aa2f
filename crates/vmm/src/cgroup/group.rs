//! One control group, in either version of the kernel's interface.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

const PERIOD_MICROS: u64 = 100_000;
const MOST_WEIGHT: u32 = 10_000;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Group {
    V1 { cpu: PathBuf, memory: PathBuf, pids: PathBuf },
    V2(PathBuf),
}

impl Group {
    fn dirs(&self) -> Vec<&Path> {
        match self {
            Self::V1 { cpu, memory, pids } => vec![cpu, memory, pids],
            Self::V2(dir) => vec![dir],
        }
    }

    pub(super) fn child(&self, name: impl AsRef<Path>) -> Self {
        let name = name.as_ref();
        match self {
            Self::V1 { cpu, memory, pids } => {
                Self::V1 { cpu: cpu.join(name), memory: memory.join(name), pids: pids.join(name) }
            }
            Self::V2(dir) => Self::V2(dir.join(name)),
        }
    }

    pub(super) fn children(&self) -> Vec<Self> {
        let entries = self.dirs().into_iter().flat_map(fs::read_dir).flatten().flatten();
        entries.filter(|it| it.path().is_dir()).map(|it| self.child(it.file_name())).collect()
    }

    pub fn create(&self) -> io::Result<()> {
        self.dirs().into_iter().try_for_each(|dir| fs::create_dir_all(dir).map_err(at(dir)))
    }

    /// Lets its children have limits. In v2 it must hold no process of its own.
    pub(super) fn delegate(&self) -> io::Result<()> {
        let Self::V2(dir) = self else { return Ok(()) };
        set(dir, "cgroup.subtree_control", "+cpu +memory +pids")
    }

    /// Sets the group's share of the CPU. `weight` is on the scale of cgroup v2.
    pub(super) fn set_weight(&self, weight: u32) -> io::Result<()> {
        let weight = weight.clamp(1, MOST_WEIGHT);
        match self {
            Self::V1 { cpu, .. } => set(cpu, "cpu.shares", weight * 1024 / 100),
            Self::V2(dir) => set(dir, "cpu.weight", weight),
        }
    }

    /// Limits the group to `bytes` of memory, `threads` threads and `cpu_percent` of one core.
    pub(super) fn limit(&self, bytes: u64, threads: u32, cpu_percent: u32) -> io::Result<()> {
        let quota = PERIOD_MICROS * u64::from(cpu_percent) / 100;
        // The files for swap are absent where the kernel does not count it.
        match self {
            Self::V1 { cpu, memory, pids } => {
                // The limit with swap may at no time be under the one without.
                let with_swap = |bytes: &dyn Display| {
                    unless(ErrorKind::NotFound, set(memory, "memory.memsw.limit_in_bytes", bytes))
                };
                with_swap(&-1)?;
                set(memory, "memory.limit_in_bytes", bytes)?;
                with_swap(&(2 * bytes))?;
                set(pids, "pids.max", threads)?;
                // A quota above an ancestor's is refused, and then the ancestor's binds.
                set(cpu, "cpu.cfs_quota_us", -1)?;
                unless(ErrorKind::InvalidInput, set(cpu, "cpu.cfs_quota_us", quota))
            }
            Self::V2(dir) => {
                set(dir, "memory.max", bytes)?;
                unless(ErrorKind::NotFound, set(dir, "memory.swap.max", bytes))?;
                set(dir, "pids.max", threads)?;
                set(dir, "cpu.max", format_args!("{quota} {PERIOD_MICROS}"))
            }
        }
    }

    /// Moves a process in. It blocks for some milliseconds, while the kernel waits for every core.
    pub fn add(&self, pid: u32) -> io::Result<()> {
        self.dirs().into_iter().try_for_each(|dir| set(dir, "cgroup.procs", pid))
    }

    /// Whether the kernel has killed a process in it for want of memory.
    pub fn had_oom_kill(&self) -> bool {
        let counts = fs::read_to_string(match self {
            Self::V1 { memory, .. } => memory.join("memory.oom_control"),
            Self::V2(dir) => dir.join("memory.events"),
        });
        let counts = counts.unwrap_or_default();
        counts.lines().any(|line| line.strip_prefix("oom_kill ").is_some_and(|count| count != "0"))
    }

    /// Whether it has ever been at its own limit of memory, which a kill by the host need not mean.
    pub fn has_been_full(&self) -> bool {
        let (file, name) = match self {
            Self::V1 { memory, .. } => (memory.join("memory.failcnt"), ""),
            Self::V2(dir) => (dir.join("memory.events"), "oom "),
        };
        let counts = fs::read_to_string(file).unwrap_or_default();
        counts.lines().any(|line| line.strip_prefix(name).is_some_and(|count| count != "0"))
    }

    pub fn remove(&self) -> io::Result<()> {
        let remove = |dir| unless(ErrorKind::NotFound, fs::remove_dir(dir).map_err(at(dir)));
        // Each is tried, whatever became of the others.
        self.dirs().into_iter().map(remove).collect::<Vec<_>>().into_iter().collect()
    }
}

fn set(dir: &Path, name: &str, value: impl Display) -> io::Result<()> {
    let path = dir.join(name);
    let file = File::options().write(true).open(&path);
    file.and_then(|mut file| file.write_all(value.to_string().as_bytes())).map_err(at(&path))
}

fn at(path: &Path) -> impl FnOnce(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

fn unless(harmless: ErrorKind, result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == harmless { Ok(()) } else { Err(error) })
}
