//! QEMU's `microvm` machine, on KVM or emulated.

mod api;
mod command;
mod pages;
mod state;
mod vm;

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use aenv_types::{Platform, RuntimeKind};
use async_trait::async_trait;

use self::command::Origin;
use self::vm::QemuVm;
use crate::{Boot, Runtime, Spec, StartError, Vm, cpu};

/// Everything that the emulator has, less five-level paging, which lengthens each page walk.
const EMULATED_CPU: &str = "max,la57=off";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Accelerator {
    Kvm,
    Emulation,
}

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
        };
        Self { binary, version, accelerator, cpu, platform, counter_khz: OnceLock::new() }
    }
}

#[async_trait]
impl Runtime for Qemu {
    fn platform(&self) -> &Platform {
        &self.platform
    }

    async fn boot(&self, spec: &Spec<'_>, boot: &Boot) -> Result<Box<dyn Vm>, StartError> {
        Ok(Box::new(QemuVm::start(self, spec, Origin::Boot(boot)).await?))
    }

    async fn restore(
        &self,
        spec: &Spec<'_>,
        memory: &Path,
        devices: &[u8],
    ) -> Result<Box<dyn Vm>, StartError> {
        Ok(Box::new(QemuVm::start(self, spec, Origin::Restore { memory, devices }).await?))
    }
}
