//! A QEMU that waits for its guest's devices.

use aenv_types::MemoryRegion;
use async_trait::async_trait;
use serde_json::{Value, json};

use super::vm::QemuVm;
use super::{Accelerator, disks, ioapic, state};
use crate::error::CALL_LIMIT;
use crate::{Process, Restore, StartError, Started, Vm, Waiting};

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

    async fn map(&mut self, restore: Restore<'_>) -> Result<(), StartError> {
        let mut stream = state::as_migration(restore.devices).ok_or(StartError::ForeignState)?;
        if self.accelerator == Accelerator::Kvm {
            ioapic::release_pins(&mut stream);
        }
        self.vm.process.jail.give(INCOMING, &stream).map_err(StartError::Jail)?;
        if self.lacks_disk {
            disks::give_root(&mut self.vm.api, restore.files.disk).await?;
        }
        Ok(())
    }

    fn memory_regions(&self) -> Result<Vec<MemoryRegion>, StartError> {
        let (length, address) = (self.vm.process.machine.memory_bytes(), self.vm.memory_address);
        Ok(vec![MemoryRegion { offset: 0, length, address }])
    }

    async fn run(self: Box<Self>) -> Started<dyn Vm> {
        let mut vm = self.vm;
        let from = json!({"uri": format!("file:{INCOMING}")});
        let resumed = |event: &Value| (event["event"] == "RESUME").then_some(Ok(()));
        let loaded = vm.api.call_until("migrate-incoming", from, CALL_LIMIT, resumed).await;
        vm.process.explain(loaded).await?;
        Ok(Box::new(vm))
    }
}
