//! A control group for each VMM and one for the disk daemon, under one for the server's instance.

mod group;
mod place;

use std::io;
use std::num::NonZero;
use std::path::Path;

use aenv_types::{MIB, Machine};

pub(crate) use self::group::Group;

const DAEMON: &str = "disks";
/// For a VMM's heap, an emulator's translated code, and the cached modules drive.
const OVERHEAD_BYTES: u64 = 640 * MIB;
/// For threads besides the vCPUs'. QEMU aborts if it cannot start one.
const OVERHEAD_THREADS: u32 = 128;
/// gVisor takes a few of the host's threads for each of its guest's processes.
const GVISOR_THREADS: u32 = 8192;
/// What the kernel gives a process that is in no group.
const USUAL_WEIGHT: u32 = 100;

/// Where one server makes its control groups.
#[derive(Debug)]
pub struct Cgroups {
    all: Group,
    cpu_percent: Option<u32>,
}

impl Cgroups {
    /// Makes the group `name` under `parent`, a path in each hierarchy, or where this host's kind
    /// calls for it. `cpu_percent` is how much of a core a VMM may use for each vCPU.
    pub fn open(parent: Option<&Path>, name: &str, cpu_percent: Option<u32>) -> io::Result<Self> {
        let all = place::parent(parent)?.child(name);
        all.create()?;
        all.delegate()?;
        // In v1 the group competes with each of the server's threads. In v2 it competes with the
        // server's whole group, which a larger weight would starve.
        let rivals = match all {
            Group::V1 { .. } => std::thread::available_parallelism().map_or(1, NonZero::get),
            Group::V2(_) => 1,
        };
        all.set_weight(u32::try_from(rivals).unwrap_or(1) * USUAL_WEIGHT)?;
        Ok(Self { all, cpu_percent })
    }

    /// Names a child group, without creating it.
    pub(crate) fn group(&self, name: &str) -> Group {
        self.all.child(name)
    }

    pub(crate) fn limit(
        &self,
        group: &Group,
        machine: Machine,
        holds_kernel: bool,
    ) -> io::Result<()> {
        group.set_weight(machine.cpus * USUAL_WEIGHT)?;
        // A page of a shared file is charged to whoever touches it first. So there is room for
        // all of the memory's file beside a private copy of every page, and no guest can bring
        // its VMM to the limit.
        let bytes = 2 * machine.memory_bytes() + machine.memory_bytes() / 16 + OVERHEAD_BYTES;
        // By default the devices get a core beside the vCPUs.
        let percent = self.cpu_percent.map_or(100 * (machine.cpus + 1), |it| it * machine.cpus);
        let threads = if holds_kernel { GVISOR_THREADS } else { machine.cpus + OVERHEAD_THREADS };
        group.limit(bytes, threads, percent)
    }

    /// Every guest waits for the daemon, so it has no limit and comes first.
    pub(crate) fn shelter(&self, pid: u32) -> io::Result<()> {
        let group = self.group(DAEMON);
        group.create()?;
        group.set_weight(u32::MAX)?;
        group.add(pid)
    }

    /// Removes the server's groups that are empty.
    pub(crate) fn remove(&self) {
        self.all.children().iter().chain([&self.all]).for_each(|group| drop(group.remove()));
    }
}
