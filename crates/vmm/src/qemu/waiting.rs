//! A QEMU that waits for its guest's devices.

use std::path::Path;

use aenv_types::Machine;
use async_trait::async_trait;
use serde_json::{Value, json};

use super::vm::QemuVm;
use super::{Accelerator, disks, ioapic, state};
use crate::error::CALL_LIMIT;
use crate::{Files, Process, StartError, Vm, Waiting};

const INCOMING: &str = "incoming";

#[derive(Debug)]
pub(super) struct WaitingQemu {
    pub vm: QemuVm,
    pub lacks_disk: bool,
    pub accelerator: Accelerator,
}

#[async_trait]
impl Waiting for WaitingQemu {
    fn process(&self) -> &Process {
        &self.vm.process
    }

    fn memory_address(&self) -> Option<u64> {
        Some(self.vm.memory_address)
    }

    async fn load(
        self: Box<Self>,
        _: Machine,
        files: &Files<'_>,
        _: &Path,
        devices: &[u8],
    ) -> Result<Box<dyn Vm>, StartError> {
        let Self { mut vm, lacks_disk, accelerator } = *self;
        let mut stream = state::as_migration(devices).ok_or(StartError::ForeignState)?;
        if accelerator == Accelerator::Kvm {
            ioapic::release_pins(&mut stream);
        }
        vm.process.jail.give(INCOMING, &stream).map_err(StartError::Jail)?;
        if lacks_disk {
            disks::give_root(&mut vm.api, files.disk).await?;
        }
        let from = json!({"uri": format!("file:{INCOMING}")});
        let resumed = |event: &Value| (event["event"] == "RESUME").then_some(Ok(()));
        match vm.api.call_until("migrate-incoming", from, CALL_LIMIT, resumed).await {
            Ok(()) => Ok(Box::new(vm)),
            Err(error) => Err(vm.process.explain(error).await),
        }
    }
}
