//! Stock Firecracker, under its jailer.

mod api;
mod breakpoint;
mod command;
mod dump;
mod files;
mod vm;
mod waiting;

use std::path::PathBuf;

use aenv_types::{HostTraits, Machine, PAGE_SIZE, Platform, RuntimeKind};
use async_trait::async_trait;

use self::breakpoint::Breakpoint;
pub use self::dump::Dump;
use self::files::{INITRAMFS, KERNEL};
pub(crate) use self::vm::FirecrackerVm;
use self::waiting::WaitingFirecracker;
use crate::{Binding, Boot, Files, Known, Runtime, Spec, StartError, Started, Vm, Waiting, cpu};

/// The [`Runtime`] that starts guests in Firecracker.
#[derive(Debug)]
pub struct Firecracker {
    binary: PathBuf,
    jailer: PathBuf,
    platform: Platform,
    most_mappings: u64,
    cpu_template: Option<serde_json::Value>,
    has_breakpoints: bool,
}

impl Firecracker {
    /// `binary` must be a canonical path: the jailer names the jail after the file it resolves to.
    pub fn new(binary: PathBuf, jailer: PathBuf, version: &str) -> Self {
        // A patch release keeps the snapshot format.
        let version = version.trim_start_matches('v').split('.').take(2).collect::<Vec<_>>();
        let platform = Platform {
            runtime: RuntimeKind::Firecracker,
            version: version.join("."),
            cpu: cpu::host_model(),
            host: HostTraits { kernel: cpu::host_kernel(), ..cpu::host_traits() },
        };
        let most = std::fs::read_to_string("/proc/sys/vm/max_map_count").unwrap_or_default();
        Self {
            binary,
            jailer,
            platform,
            most_mappings: most.trim().parse().unwrap_or(65_530).max(2),
            cpu_template: None,
            has_breakpoints: Breakpoint::is_possible(),
        }
    }

    /// Guests boot with this custom template, and so load on any host that has one of this `name`.
    pub fn with_cpu_template(mut self, name: &str, template: serde_json::Value) -> Self {
        (self.platform.cpu, self.cpu_template) = (cpu::templated(name), Some(template));
        self.platform.host = HostTraits { kernel: cpu::host_kernel(), ..HostTraits::default() };
        self
    }
}

#[async_trait]
impl Runtime for Firecracker {
    fn platform(&self) -> &Platform {
        &self.platform
    }

    async fn boot(&self, spec: &Spec<'_>, files: &Files<'_>, boot: &Boot) -> Started<dyn Vm> {
        let (mut vm, _) = FirecrackerVm::spawn(self, spec, false).await?;
        let shared = [(KERNEL, boot.kernel.as_path()), (INITRAMFS, boot.initramfs.as_path())];
        files::give(&vm.process, vm.uid, files, &shared).await.map_err(StartError::Files)?;
        let booted = vm.boot(self, files.drives.len()).await;
        vm.process.explain(booted).await?;
        files::unblock_disks(&vm.process, vm.uid).map_err(StartError::Files)?;
        Ok(Box::new(vm))
    }

    async fn spawn(&self, spec: &Spec<'_>, _: Known<'_>) -> Started<dyn Waiting> {
        // An unconfined VMM is a benchmark's baseline, and so runs as it would without aenv.
        let with_breakpoint = self.has_breakpoints && spec.uid.is_some();
        let (vm, breakpoint) = FirecrackerVm::spawn(self, spec, with_breakpoint).await?;
        Ok(Box::new(WaitingFirecracker::new(vm, breakpoint)))
    }

    fn binding(&self) -> Binding {
        Binding::Nothing
    }

    fn takes_pages(&self) -> bool {
        self.has_breakpoints
    }

    /// It maps each reported block anew, and a process may have only so many mappings.
    fn least_reported_order(&self, machine: Machine) -> u32 {
        let blocks = (machine.memory_bytes() / PAGE_SIZE).div_ceil(self.most_mappings / 2);
        blocks.next_power_of_two().ilog2()
    }
}
