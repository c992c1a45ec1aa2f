//! One running Firecracker.

use std::fs::{self, File};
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
use crate::leftover::Record;
use crate::{
    AdoptError, Boot, CallError, Files, Pages, Process, SaveError, Saved, Spec, StartError, Vm,
    Waiting, kernel,
};

const KERNEL: &str = "kernel";
const INITRAMFS: &str = "initramfs";
const MEMORY: &str = "memory";
const INCOMING: &str = "incoming";
const DEVICES: &str = "devices";
/// Firecracker clears its dirty bits as it saves. After a save that failed, or whose server died,
/// nothing says which of those pages arrived. So while this file exists, a save writes them all.
const IN_DOUBT: &str = "in-doubt";

#[derive(Debug)]
pub(crate) struct FirecrackerVm {
    process: Process,
    api: Api,
    /// For the files that it is given before it has a guest.
    uid: Option<u32>,
}

impl FirecrackerVm {
    pub(super) async fn spawn(vmm: &Firecracker, spec: &Spec<'_>) -> Result<Self, StartError> {
        let process = command::spawn(vmm, spec).await?;
        let api = match Api::connect(&process).await {
            Ok(api) => api,
            Err(error) => return Err(process.explain(error).await),
        };
        let (platform, root) = (vmm.platform.clone(), process.jail.root.clone());
        let record = Record { platform, machine: spec.machine, root, memory_address: None };
        record.keep(&process.jail).map_err(StartError::Jail)?;
        Ok(Self { process, api, uid: spec.uid })
    }

    /// Also says whether the guest is stopped. A save that is under way is waited out.
    pub async fn adopt(process: Process) -> Result<(Self, bool), AdoptError> {
        let asked = async {
            let mut api = Api::reconnect(&process).await?;
            Ok((api.call(Method::GET, "/", Value::Null, CALL_LIMIT).await?, api))
        };
        let (instance, api) = process.or_ended(asked.await).await?;
        match instance["state"].as_str() {
            Some(state @ ("Running" | "Paused")) => {
                Ok((Self { process, api, uid: None }, state == "Paused"))
            }
            _ => Err(AdoptError::NoGuest),
        }
    }

    pub(super) async fn boot(
        self,
        size: Machine,
        cpu_template: Option<Value>,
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
        calls.extend(cpu_template.map(|template| ("/cpu-config".into(), template)));
        calls.extend((0..files.drives.len()).map(|index| drive(&files::drive(index), false)));
        calls.extend([
            ("/network-interfaces/net".into(), network),
            ("/balloon".into(), balloon),
            ("/actions".into(), json!({"action_type": "InstanceStart"})),
        ]);
        self.start(calls, files).await
    }

    async fn start(
        mut self,
        calls: Vec<(String, Value)>,
        files: &Files<'_>,
    ) -> Result<Self, StartError> {
        for (path, body) in calls {
            if let Err(error) = self.api.put(&path, body).await {
                return Err(self.process.explain(error).await);
            }
        }
        match self.limit_disks(files.drives.len()).await {
            Ok(()) => Ok(self),
            Err(error) => Err(self.process.explain(error).await),
        }
    }

    /// Also when there is no limit, as a saved state has that of the server that saved it.
    async fn limit_disks(&mut self, drives: usize) -> Result<(), CallError> {
        let rates = self.process.jail.site.disk_limit.rates();
        let [bytes, operations] = rates.map(|size| json!({"size": size, "refill_time": 1000}));
        let limiter = json!({"bandwidth": bytes, "ops": operations});
        for name in std::iter::once(DISK.to_owned()).chain((0..drives).map(files::drive)) {
            let drive = json!({"drive_id": name, "rate_limiter": limiter});
            self.api.call(Method::PATCH, &format!("/drives/{name}"), drive, CALL_LIMIT).await?;
        }
        Ok(())
    }

    async fn set_state(&mut self, state: &str) -> Result<(), CallError> {
        self.api.call(Method::PATCH, "/vm", json!({"state": state}), CALL_LIMIT).await.map(drop)
    }

    async fn create_snapshot(&mut self, kind: &str, memory: &str) -> Result<(), CallError> {
        let to = json!({"snapshot_type": kind, "snapshot_path": DEVICES, "mem_file_path": memory});
        self.api.call(Method::PUT, "/snapshot/create", to, SAVE_LIMIT).await.map(drop)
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
        machine: Machine,
        files: &Files<'_>,
        memory: &Path,
        devices: &[u8],
    ) -> Result<Box<dyn Vm>, StartError> {
        self.process.fit(machine).map_err(StartError::Cgroup)?;
        self.process.jail.give(INCOMING, devices).map_err(StartError::Jail)?;
        files::give(&self.process, self.uid, files, &[(MEMORY, memory)])
            .await
            .map_err(StartError::Files)?;
        let load = json!({
            "snapshot_path": INCOMING,
            "mem_backend": {"backend_type": "File", "backend_path": MEMORY},
            "track_dirty_pages": true, "resume_vm": true,
        });
        Ok(Box::new(self.start(vec![("/snapshot/load".into(), load)], files).await?))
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
        let mark = self.process.jail.dir.join(IN_DOUBT);
        let kind = if mark.exists() { "Full" } else { "Diff" };
        File::create(&mark).map_err(SaveError::Pages)?;
        self.create_snapshot(kind, CHANGES).await?;
        fs::remove_file(mark).map_err(SaveError::Pages)?;
        let devices = self.process.jail.take(DEVICES).map_err(SaveError::Devices)?;
        Ok(Saved { devices, pages: Pages::Written })
    }

    async fn save_stock(&mut self) -> Result<(), SaveError> {
        self.process.jail.keep(IN_DOUBT, &[]).map_err(SaveError::Pages)?;
        Ok(self.create_snapshot("Full", "stock").await?)
    }
}
