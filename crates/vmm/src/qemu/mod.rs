//! QEMU's `microvm` machine, on KVM or emulated.

mod api;
mod command;

mod disks;
mod filter;
mod ioapic;
mod pages;
mod state;

mod vm;
mod waiting;

use std::path::PathBuf;
use std::sync::OnceLock;

use aenv_types::{Machine, Platform, RuntimeKind};
use async_trait::async_trait;

pub(crate) use self::api::guest_asked_to_end;
use self::command::Origin;
pub(crate) use self::vm::QemuVm;
use self::waiting::WaitingQemu;
use crate::{Binding, Boot, Files, Known, Runtime, Spec, Started, Vm, Waiting, cpu};

/// Everything that the emulator has, less five-level paging, which lengthens each page walk.
const EMULATED_CPU: &str = "max,la57=off";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Accelerator {
    Kvm,
    Emulation,
}

/// The [`Runtime`] that starts guests in QEMU.
#[derive(Debug)]
pub struct Qemu {
    binary: PathBuf,
    version: (u32, u32),
    accelerator: Accelerator,
    cpu: String,
    platform: Platform,
    counter_khz: OnceLock<u128>,
}

impl Qemu {
    /// `version` is the major and minor number; `cpu` is a value for QEMU's `-cpu`.
    pub fn new(
        binary: PathBuf,
        version: (u32, u32),
        accelerator: Accelerator,
        cpu: Option<&str>,
    ) -> Self {
        let (runtime, usual_cpu) = match accelerator {
            Accelerator::Kvm => (RuntimeKind::QemuKvm, "host"),
            Accelerator::Emulation => (RuntimeKind::QemuEmulated, EMULATED_CPU),
        };
        let cpu = cpu.unwrap_or(usual_cpu).to_owned();
        let platform = Platform {
            runtime,
            // `microvm` has no versioned machine types, so its state may change in any release.
            version: format!("{}.{}", version.0, version.1),
            cpu: format!("{} as {cpu}", cpu::host_model()),
            host: if matches!(accelerator, Accelerator::Kvm) {
                cpu::host_traits()
            } else {
                Default::default()
            },
        };
        Self { binary, version, accelerator, cpu, platform, counter_khz: OnceLock::new() }
    }

    /// Guests see this named model, and so load on any host of the vendor that has its features.
    pub fn with_cpu_template(mut self, model: &str) -> Self {
        (self.platform.cpu, self.platform.host) = (cpu::templated(model), Default::default());
        self.cpu = match self.accelerator {
            // QEMU would otherwise leave out what the host lacks, under a guest that uses it.
            Accelerator::Kvm => format!("{model},enforce"),
            Accelerator::Emulation => model.to_owned(),
        };
        self
    }
}

#[async_trait]
impl Runtime for Qemu {
    fn platform(&self) -> &Platform {
        &self.platform
    }

    async fn boot(&self, spec: &Spec<'_>, files: &Files<'_>, boot: &Boot) -> Started<dyn Vm> {
        let mut vm = QemuVm::spawn(self, spec, Origin::Boot { files, boot }).await?;
        vm.proceed().await?;
        Ok(Box::new(vm))
    }

    async fn spawn(&self, spec: &Spec<'_>, known: Known<'_>) -> Started<dyn Waiting> {
        let vm = QemuVm::spawn(self, spec, Origin::Restore(known)).await?;
        let lacks_disk = matches!(known, Known::Shared { .. });
        Ok(Box::new(WaitingQemu { vm, lacks_disk, accelerator: self.accelerator }))
    }

    fn binding(&self) -> Binding {
        Binding::Files
    }

    fn takes_pages(&self) -> bool {
        true
    }

    fn least_reported_order(&self, _: Machine) -> u32 {
        0
    }
}
