//! One running Firecracker.

use std::fs::{self, File};
use std::io;
use std::sync::Arc;

use aenv_types::network::{TAP_NAME, guest_mac};
use async_trait::async_trait;
use hyper::Method;
use serde_json::{Value, json};

use super::api::Api;
use super::breakpoint::Breakpoint;
use super::dump::{self, Dump};
use super::files::{self, CHANGES, DISK, INITRAMFS, KERNEL, MODULES};
use super::{Firecracker, command};
use crate::error::{CALL_LIMIT, SAVE_LIMIT};
use crate::jail::Jail;
use crate::spawn::{Descriptors, spawn};
use crate::{
    AdoptError, CallError, Pages, Process, SaveError, Saved, Spec, StartError, Vm, kernel,
};

const DEVICES: &str = "devices";
const DUMP: &str = "dump";
/// Firecracker clears its dirty bits as it saves. After a save that failed, or whose server died,
/// nothing says which of those pages arrived. So while this file exists, a save writes them all.
const IN_DOUBT: &str = "in-doubt";

#[derive(Debug)]
pub(crate) struct FirecrackerVm {
    pub(super) process: Process,
    pub(super) api: Api,
    /// The VMM's user, if it is confined. It is needed only until the VMM has a guest.
    pub(super) uid: Option<u32>,
}

impl FirecrackerVm {
    /// Starts a Firecracker that has no guest yet, and connects to its API.
    pub(super) async fn spawn(
        vmm: &Firecracker,
        spec: &Spec<'_>,
        with_breakpoint: bool,
    ) -> Result<(Self, Option<Breakpoint>), StartError> {
        let jail = spec.jails.create(&command::root(vmm)).map_err(StartError::Jail)?;
        let (give, given) = tokio::sync::oneshot::channel();
        let prepare = move |_: &Jail| {
            if with_breakpoint {
                let _ = give.send(Breakpoint::set()?);
            }
            Ok(Descriptors::default())
        };
        let process = spawn(command::build(vmm, &jail.dir, spec.uid), jail, spec, prepare).await?;
        let breakpoint = given.await.ok();
        let api = process.explain(Api::connect(&process).await).await?;
        process.record(vmm.platform.clone(), None, None).map_err(StartError::Jail)?;
        Ok((Self { process, api, uid: spec.uid }, breakpoint))
    }

    /// Reconnects to a Firecracker, after any save under way, and says if its guest is stopped.
    pub async fn adopt(process: Process) -> Result<(Box<dyn Vm>, bool), AdoptError> {
        let asked = async {
            let mut api = Api::reconnect(&process).await?;
            Ok((api.call(Method::GET, "/", Value::Null, CALL_LIMIT).await?, api))
        };
        let (instance, api) = process.or_ended(asked.await).await?;
        match instance["state"].as_str() {
            Some(state @ ("Running" | "Paused")) => {
                Ok((Box::new(Self { process, api, uid: None }), state == "Paused"))
            }
            _ => Err(AdoptError::NoGuest),
        }
    }

    /// Configures the machine and starts its kernel, whose files must be in the jail already.
    pub async fn boot(&mut self, vmm: &Firecracker, drives: usize) -> Result<(), CallError> {
        let size = self.process.machine;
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
        if let Some(template) = vmm.cpu_template.clone() {
            self.api.put("/cpu-config", template).await?;
        }
        self.add_disk(DISK).await?;
        self.add_drive(MODULES, "Sync").await?;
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
        match self.add_drive(name, "Async").await {
            Err(refusal @ CallError::Refused { .. }) => {
                tracing::warn!("a guest's disk cannot use io_uring: {refusal}");
                self.add_drive(name, "Sync").await
            }
            added => added,
        }
    }

    async fn add_drive(&mut self, name: &str, engine: &str) -> Result<(), CallError> {
        let drive = json!({
            "drive_id": name, "path_on_host": name, "io_engine": engine,
            "is_root_device": false, "is_read_only": name == MODULES,
        });
        self.api.put(&format!("/drives/{name}"), drive).await
    }

    /// Sets the disks' rate limit even if there is none, as a saved state brings its old limit.
    pub(super) async fn limit_disks(&mut self, drives: usize) -> Result<(), CallError> {
        let rates = self.process.jail.context.disk_limit.rates();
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
