//! Stock Firecracker, under its jailer.

mod api;
mod command;
mod vm;

use std::path::{Path, PathBuf};

use aenv_types::{Platform, RuntimeKind};
use async_trait::async_trait;

use self::vm::FirecrackerVm;
use crate::{Boot, Runtime, Spec, StartError, Vm, cpu};

#[derive(Debug)]
pub struct Firecracker {
    binary: PathBuf,
    jailer: PathBuf,
    platform: Platform,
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
        };
        Self { binary, jailer, platform }
    }
}

#[async_trait]
impl Runtime for Firecracker {
    fn platform(&self) -> &Platform {
        &self.platform
    }

    async fn boot(&self, spec: &Spec<'_>, boot: &Boot) -> Result<Box<dyn Vm>, StartError> {
        Ok(Box::new(FirecrackerVm::boot(self, spec, boot).await?))
    }

    async fn restore(
        &self,
        spec: &Spec<'_>,
        memory: &Path,
        devices: &[u8],
    ) -> Result<Box<dyn Vm>, StartError> {
        Ok(Box::new(FirecrackerVm::restore(self, spec, memory, devices).await?))
    }
}
