//! One running Firecracker.

use std::fs::{self, File};
use std::io;
use std::sync::Arc;

use aenv_types::Machine;
use aenv_types::network::{TAP_NAME, guest_mac};
use async_trait::async_trait;
use hyper::Method;
use serde_json::{Value, json};

use super::Firecracker;
use super::api::Api;
use super::dump::{self, Dump};
use super::files::{self, CHANGES, DISK, MODULES};
use crate::error::{CALL_LIMIT, SAVE_LIMIT};
use crate::leftover::Record;
use crate::{
    AdoptError, Boot, CallError, Files, Pages, Process, SaveError, Saved, Spec, StartError, Vm,
    kernel,
};

const KERNEL: &str = "kernel";
const INITRAMFS: &str = "initramfs";
const DEVICES: &str = "devices";
const DUMP: &str = "dump";
/// Firecracker clears its dirty bits as it saves. After a save that failed, or whose server died,
/// nothing says which of those pages arrived. So while this file exists, a save writes them all.
const IN_DOUBT: &str = "in-doubt";

#[derive(Debug)]
pub(crate) struct FirecrackerVm {
    pub(super) process: Process,
    pub(super) api: Api,
    /// For the files that it is given before it has a guest.
    pub(super) uid: Option<u32>,
}

impl FirecrackerVm {
    pub(super) async fn connect(
        vmm: &Firecracker,
        spec: &Spec<'_>,
        process: Process,
    ) -> Result<Self, StartError> {
        let api = process.explain(Api::connect(&process).await).await?;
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
        mut self,
        size: Machine,
        cpu_template: Option<Value>,
        files: &Files<'_>,
        boot: &Boot,
    ) -> Result<Self, StartError> {
        let shared = [(KERNEL, boot.kernel.as_path()), (INITRAMFS, boot.initramfs.as_path())];
        files::give(&self.process, self.uid, files, &shared).await.map_err(StartError::Files)?;
        let started = self.configure_and_start(size, cpu_template, files.drives.len()).await;
        self.process.explain(started).await?;
        files::unblock_disks(&self.process, self.uid).map_err(StartError::Files)?;
        Ok(self)
    }

    async fn configure_and_start(
        &mut self,
        size: Machine,
        cpu_template: Option<Value>,
        drives: usize,
    ) -> Result<(), CallError> {
        let machine = json!({
            "vcpu_count": size.cpus, "mem_size_mib": size.memory_mib,
            "track_dirty_pages": true,
        });
        self.api.put("/machine-config", machine).await?;
        let source = json!({
            "kernel_image_path": KERNEL, "initrd_path": INITRAMFS,
            "boot_args": format!("{} reboot=k", kernel::ARGUMENTS),
        });
        self.api.put("/boot-source", source).await?;
        if let Some(template) = cpu_template {
            self.api.put("/cpu-config", template).await?;
        }
        self.add_disk(DISK).await?;
        self.add_drive(MODULES, true, "Sync").await?;
        for index in 0..drives {
            self.add_disk(&files::drive(index)).await?;
        }
        let network =
            json!({"iface_id": "net", "host_dev_name": TAP_NAME, "guest_mac": guest_mac()});
        self.api.put("/network-interfaces/net", network).await?;
        let balloon = json!({"amount_mib": 0, "deflate_on_oom": true, "free_page_reporting": true});
        self.api.put("/balloon", balloon).await?;
        self.api.put("/actions", json!({"action_type": "InstanceStart"})).await?;
        self.limit_disks(drives).await
    }

    /// A disk may have to wait for a distant store. The `Sync` engine would wait on the thread that
    /// also serves the network and the API, so it is used only on a host that forbids io_uring.
    async fn add_disk(&mut self, name: &str) -> Result<(), CallError> {
        match self.add_drive(name, false, "Async").await {
            Err(refusal @ CallError::Refused { .. }) => {
                tracing::warn!("a guest's disk cannot use io_uring: {refusal}");
                self.add_drive(name, false, "Sync").await
            }
            added => added,
        }
    }

    async fn add_drive(
        &mut self,
        name: &str,
        read_only: bool,
        engine: &str,
    ) -> Result<(), CallError> {
        let drive = json!({
            "drive_id": name, "path_on_host": name, "io_engine": engine,
            "is_root_device": false, "is_read_only": read_only,
        });
        self.api.put(&format!("/drives/{name}"), drive).await
    }

    /// Also when there is no limit, as a saved state has that of the server that saved it.
    pub(super) async fn limit_disks(&mut self, drives: usize) -> Result<(), CallError> {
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

    async fn save(&mut self, may_copy: bool) -> Result<Saved, SaveError> {
        let jail = Arc::clone(&self.process.jail);
        let (mark, copy) = (jail.dir.join(IN_DOUBT), jail.root.join(DUMP));
        let kind = if mark.exists() { "Full" } else { "Diff" };
        let file = (may_copy && kind == "Diff").then(|| dump::create(&copy));
        let file = file.transpose().map_err(SaveError::Pages)?.flatten();
        File::create(&mark).map_err(SaveError::Pages)?;
        let created = self.create_snapshot(kind, if file.is_some() { DUMP } else { CHANGES }).await;
        // From here on the copy lasts only as long as this process has it.
        let _ = fs::remove_file(copy);
        created?;
        let pages = match file {
            Some(file) => {
                let found = tokio::task::spawn_blocking(move || Dump::of(&file, mark));
                found.await.map_err(io::Error::other).flatten().map(Pages::Dumped)
            }
            None => fs::remove_file(mark).map(|()| Pages::Written),
        };
        let pages = pages.map_err(SaveError::Pages)?;
        Ok(Saved { devices: jail.take(DEVICES).map_err(SaveError::Devices)?, pages })
    }

    async fn save_stock(&mut self) -> Result<(), SaveError> {
        self.process.jail.keep(IN_DOUBT, &[]).map_err(SaveError::Pages)?;
        Ok(self.create_snapshot("Diff", "stock").await?)
    }
}
