//! Firecracker, QEMU and gVisor behind one trait.
//!
//! The two VMMs are given the same [`Files`] and show the guest the same devices: a root disk, a
//! read-only modules drive, any extra drives, a network card on the namespace's tap, a balloon and a
//! serial console. gVisor has the same tap and console, and reads each disk as a directory. Its process
//! is called a VMM here too.

mod cgroup;
mod confine;
mod console;
mod cpu;
mod disk_limit;
mod ending;
mod error;
mod firecracker;
mod gvisor;
mod jail;
mod jails;
mod kernel;
mod leftover;
mod meter;
mod process;
mod qemu;
mod runtimes;
mod seccomp;
mod spawn;
mod tap;

use std::fmt::Debug;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};

use aenv_types::{Machine, MemoryRegion, Platform};
use async_trait::async_trait;

pub use cgroup::Cgroups;
pub use console::Console;
pub use disk_limit::DiskLimit;
pub use ending::{Cause, Ending};
pub use error::{AdoptError, CallError, SaveError, StartError};
pub use firecracker::{Dump, Firecracker};
pub use gvisor::{AgentPort, Gvisor};
pub use jail::JailId;
pub use jails::Jails;
pub use leftover::{Adopted, Leftover};
pub use meter::Meter;
pub use process::Process;
pub use qemu::{Accelerator, Qemu};
pub use runtimes::Runtimes;

/// Where a VMM runs, and the size of its guest.
#[derive(Debug)]
pub struct Spec<'a> {
    pub machine: Machine,
    pub jails: &'a Jails,
    /// The user that the VMM runs as. `None` leaves it unconfined, for baselines.
    pub uid: Option<u32>,
    /// The network namespace that holds the tap.
    pub namespace: BorrowedFd<'a>,
}

/// One guest's files. A VM's disk may be a block device, and any other guest's is a directory.
#[derive(Debug)]
pub struct Files<'a> {
    pub disk: &'a Path,
    pub modules: &'a Path,
    pub drives: Vec<&'a Path>,
    /// A file as long as the memory's, for a VMM that writes changed pages itself.
    pub changes: &'a Path,
}

/// What a VMM that is spawned for a restore knows of its guest.
#[derive(Clone, Copy, Debug)]
pub enum Known<'a> {
    Everything {
        files: &'a Files<'a>,
        memory: &'a Path,
    },
    /// The guest will have no extra drives. Only with [`Binding::Files`] is the VMM bound to these two.
    Shared {
        modules: &'a Path,
        memory: &'a Path,
    },
}

/// A saved guest, as a VMM loads it.
#[derive(Clone, Copy, Debug)]
pub struct Restore<'a> {
    pub machine: Machine,
    pub files: &'a Files<'a>,
    /// The VMM maps this file privately.
    pub memory: &'a Path,
    pub devices: &'a [u8],
}

/// The files of a cold boot.
#[derive(Clone, Debug)]
pub struct Boot {
    pub kernel: PathBuf,
    pub initramfs: PathBuf,
    /// The program of PID 1, which the initramfs has too.
    pub agent: &'static [u8],
}

/// What a VMM is bound to as it is spawned, and so which guests it fits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Binding {
    Nothing,
    /// The guest's size, and its number of drives.
    Size,
    /// Those, and the files of its memory and its modules.
    Files,
}

/// The outcome of starting a [`Vm`] or a [`Waiting`] VMM.
pub type Started<T> = Result<Box<T>, StartError>;

/// A VMM program, ready to start guests.
#[async_trait]
pub trait Runtime: Debug + Send + Sync {
    fn platform(&self) -> &Platform;

    /// Starts a kernel. It returns before the guest is up.
    async fn boot(&self, spec: &Spec<'_>, files: &Files<'_>, boot: &Boot) -> Started<dyn Vm>;

    /// The slow half of a restore, which can be done before anybody asks for one.
    async fn spawn(&self, spec: &Spec<'_>, known: Known<'_>) -> Started<dyn Waiting>;

    fn binding(&self) -> Binding;

    /// Whether pages may be written into a VMM between [`Waiting::map`] and [`Waiting::run`].
    fn takes_pages(&self) -> bool;

    /// The least order of free blocks that a guest of this size may report.
    fn least_reported_order(&self, machine: Machine) -> u32;
}

/// A VMM that has no guest yet. Dropping it kills it.
#[async_trait]
pub trait Waiting: Debug + Send + Sync {
    fn process(&self) -> &Process;

    /// Gives the VMM its guest, and returns once it has mapped the memory file.
    async fn map(&mut self, restore: Restore<'_>) -> Result<(), StartError>;

    /// Where the memory file is mapped in the process.
    fn memory_regions(&self) -> Result<Vec<MemoryRegion>, StartError>;

    /// Loads the saved devices, and returns once the vCPUs run.
    async fn run(self: Box<Self>) -> Started<dyn Vm>;
}

/// A guest and its VMM. Dropping it kills both.
#[async_trait]
pub trait Vm: Debug + Send + Sync {
    fn process(&self) -> &Process;

    /// The way to its agent, if that is not the guest's network.
    fn agent_port(&self) -> Option<AgentPort> {
        None
    }

    /// Stops the vCPUs.
    async fn stop(&mut self) -> Result<(), CallError>;

    /// Lets stopped vCPUs run again.
    async fn proceed(&mut self) -> Result<(), CallError>;

    /// Drains a stopped guest's I/O, and saves its devices and every page that has changed since
    /// the last save that succeeded. With `may_copy`, the host has room for a second copy of them.
    async fn save(&mut self, may_copy: bool) -> Result<Saved, SaveError>;

    /// Has the VMM save a stopped guest in its own way, to a tmpfs, as a baseline for benchmarks.
    /// QEMU and gVisor write all of the memory, and Firecracker the pages that have changed.
    async fn save_stock(&mut self) -> Result<(), SaveError>;
}

/// The result of [`Vm::save`].
#[derive(Debug)]
pub struct Saved {
    pub devices: Vec<u8>,
    pub pages: Pages,
}

/// Where the changed pages are.
#[derive(Debug)]
pub enum Pages {
    /// In [`Files::changes`].
    Written,
    /// In a copy in memory. The save has succeeded only once they are [stored](Dump::stored).
    Dumped(Dump),
    /// Still in the VMM, at these byte offsets from `address`, until the guest runs again.
    /// They may include pages that an earlier save gave too.
    InProcess { pid: u32, address: u64, ranges: Vec<Range<u64>> },
}
