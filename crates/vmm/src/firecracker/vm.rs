//! One running Firecracker.

use std::path::Path;

use aenv_types::Machine;
use aenv_types::network::{TAP_NAME, guest_mac};
use async_trait::async_trait;
use hyper::Method;
use serde_json::{Value, json};

use super::Firecracker;
use super::api::Api;
use super::command;
use super::files::{self, CHANGES, DISK, MODULES};
use crate::error::{CALL_LIMIT, SAVE_LIMIT};
use crate::{
    Boot, CallError, Files, Pages, Process, SaveError, Saved, Spec, StartError, Vm, Waiting, kernel,
};

const KERNEL: &str = "kernel";
const INITRAMFS: &str = "initramfs";
const MEMORY: &str = "memory";
const INCOMING: &str = "incoming";
const DEVICES: &str = "devices";

#[derive(Debug)]
pub(super) struct FirecrackerVm {
    process: Process,
    api: Api,
    uid: Option<u32>,
    /// Firecracker clears its dirty bits as it saves. After a save that failed, nothing says
    /// which of those pages arrived, so the next one writes them all.
    in_doubt: bool,
}

impl FirecrackerVm {
    pub async fn spawn(vmm: &Firecracker, spec: &Spec<'_>) -> Result<Self, StartError> {
        let process = command::spawn(vmm, spec).await?;
        match Api::connect(&process).await {
            Ok(api) => Ok(Self { process, api, uid: spec.uid, in_doubt: false }),
            Err(error) => Err(process.explain(error).await),
        }
    }

    pub async fn boot(
        self,
        size: Machine,
        files: &Files<'_>,
        boot: &Boot,
    ) -> Result<Self, StartError> {
        let shared = [(KERNEL, boot.kernel.as_path()), (INITRAMFS, boot.initramfs.as_path())];
        files::give(&self.process, self.uid, files, &shared).await.map_err(StartError::Files)?;
        let drive = |name: &str, read_only: bool| {
            let drive = json!({
                "drive_id": name, "path_on_host": name,
                "is_root_device": false, "is_read_only": read_only,
            });
            (format!("/drives/{name}"), drive)
        };
        let machine = json!({
            "vcpu_count": size.cpus, "mem_size_mib": size.memory_mib,
            "track_dirty_pages": true,
        });
        let source = json!({
            "kernel_image_path": KERNEL, "initrd_path": INITRAMFS,
            "boot_args": format!("{} reboot=k", kernel::ARGUMENTS),
        });
        let network =
            json!({"iface_id": "net", "host_dev_name": TAP_NAME, "guest_mac": guest_mac()});
        let balloon = json!({"amount_mib": 0, "deflate_on_oom": true, "free_page_reporting": true});
        let mut calls = vec![
            ("/machine-config".into(), machine),
            ("/boot-source".into(), source),
            drive(DISK, false),
            drive(MODULES, true),
        ];
        calls.extend((0..files.drives.len()).map(|index| drive(&files::drive(index), false)));
        calls.extend([
            ("/network-interfaces/net".into(), network),
            ("/balloon".into(), balloon),
            ("/actions".into(), json!({"action_type": "InstanceStart"})),
        ]);
        self.start(calls).await
    }

    async fn start(mut self, calls: Vec<(String, Value)>) -> Result<Self, StartError> {
        for (path, body) in calls {
            if let Err(error) = self.api.put(&path, body).await {
                return Err(self.process.explain(error).await);
            }
        }
        Ok(self)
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
impl Waiting for FirecrackerVm {
    fn process(&self) -> &Process {
        &self.process
    }

    fn memory_address(&self) -> Option<u64> {
        None
    }

    async fn load(
        self: Box<Self>,
        files: &Files<'_>,
        memory: &Path,
        devices: &[u8],
    ) -> Result<Box<dyn Vm>, StartError> {
        self.process.jail.give(INCOMING, devices).map_err(StartError::Jail)?;
        files::give(&self.process, self.uid, files, &[(MEMORY, memory)])
            .await
            .map_err(StartError::Files)?;
        let load = json!({
            "snapshot_path": INCOMING,
            "mem_backend": {"backend_type": "File", "backend_path": MEMORY},
            "track_dirty_pages": true, "resume_vm": true,
        });
        Ok(Box::new(self.start(vec![("/snapshot/load".into(), load)]).await?))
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
