//! One running Firecracker.

use std::path::Path;

use aenv_types::network::{TAP_NAME, guest_mac};
use async_trait::async_trait;
use hyper::Method;
use serde_json::{Value, json};

use super::Firecracker;
use super::api::Api;
use super::command::{self, CHANGES, DISK, MODULES};
use crate::error::{CALL_LIMIT, SAVE_LIMIT};
use crate::{Boot, CallError, Pages, Process, SaveError, Saved, Spec, StartError, Vm, kernel};

const KERNEL: &str = "kernel";
const INITRAMFS: &str = "initramfs";
const MEMORY: &str = "memory";
const INCOMING: &str = "incoming";
const DEVICES: &str = "devices";

#[derive(Debug)]
pub(super) struct FirecrackerVm {
    process: Process,
    api: Api,
    /// Firecracker clears its dirty bits as it saves. After a save that failed, nothing says
    /// which of those pages arrived, so the next one writes them all.
    in_doubt: bool,
}

impl FirecrackerVm {
    pub async fn boot(vmm: &Firecracker, spec: &Spec<'_>, boot: &Boot) -> Result<Self, StartError> {
        let jail = command::create_jail(vmm, spec)?;
        let files = [(KERNEL, boot.kernel.as_path()), (INITRAMFS, boot.initramfs.as_path())];
        let process = command::spawn(vmm, spec, jail, &files).await?;
        let drive = |name: &str, read_only: bool| {
            json!({
                "drive_id": name, "path_on_host": name,
                "is_root_device": false, "is_read_only": read_only,
            })
        };
        let machine = json!({
            "vcpu_count": spec.machine.cpus, "mem_size_mib": spec.machine.memory_mib,
            "track_dirty_pages": true,
        });
        let source = json!({
            "kernel_image_path": KERNEL, "initrd_path": INITRAMFS,
            "boot_args": format!("{} reboot=k", kernel::ARGUMENTS),
        });
        let network =
            json!({"iface_id": "net", "host_dev_name": TAP_NAME, "guest_mac": guest_mac()});
        let calls = vec![
            ("/machine-config", machine),
            ("/boot-source", source),
            ("/drives/disk", drive(DISK, false)),
            ("/drives/modules", drive(MODULES, true)),
            ("/network-interfaces/net", network),
            ("/actions", json!({"action_type": "InstanceStart"})),
        ];
        Self::start(process, calls).await
    }

    pub async fn restore(
        vmm: &Firecracker,
        spec: &Spec<'_>,
        memory: &Path,
        devices: &[u8],
    ) -> Result<Self, StartError> {
        let jail = command::create_jail(vmm, spec)?;
        jail.give(INCOMING, devices).map_err(StartError::Jail)?;
        let process = command::spawn(vmm, spec, jail, &[(MEMORY, memory)]).await?;
        let load = json!({
            "snapshot_path": INCOMING,
            "mem_backend": {"backend_type": "File", "backend_path": MEMORY},
            "track_dirty_pages": true, "resume_vm": true,
        });
        Self::start(process, vec![("/snapshot/load", load)]).await
    }

    async fn start(process: Process, calls: Vec<(&str, Value)>) -> Result<Self, StartError> {
        let ready = async {
            let mut api = Api::connect(&process).await?;
            for (path, body) in calls {
                api.put(path, body).await?;
            }
            Ok(api)
        };
        match ready.await {
            Ok(api) => Ok(Self { process, api, in_doubt: false }),
            Err(error) => Err(process.explain(error).await),
        }
    }

    async fn set_state(&mut self, state: &str) -> Result<(), CallError> {
        self.api.call(Method::PATCH, "/vm", json!({"state": state}), CALL_LIMIT).await
    }

    async fn create_snapshot(&mut self, kind: &str, memory: &str) -> Result<(), CallError> {
        let to = json!({"snapshot_type": kind, "snapshot_path": DEVICES, "mem_file_path": memory});
        self.api.call(Method::PUT, "/snapshot/create", to, SAVE_LIMIT).await
    }
}

#[async_trait]
impl Vm for FirecrackerVm {
    fn process(&self) -> &Process {
        &self.process
    }

    async fn stop(&mut self) -> Result<(), CallError> {
        self.set_state("Paused").await
    }

    async fn proceed(&mut self) -> Result<(), CallError> {
        self.set_state("Resumed").await
    }

    async fn save(&mut self) -> Result<Saved, SaveError> {
        let kind = if std::mem::replace(&mut self.in_doubt, true) { "Full" } else { "Diff" };
        self.create_snapshot(kind, CHANGES).await?;
        self.in_doubt = false;
        let devices = self.process.jail.take(DEVICES).map_err(SaveError::Devices)?;
        Ok(Saved { devices, pages: Pages::Written })
    }

    async fn save_stock(&mut self) -> Result<(), SaveError> {
        self.in_doubt = true;
        Ok(self.create_snapshot("Full", "stock").await?)
    }
}
