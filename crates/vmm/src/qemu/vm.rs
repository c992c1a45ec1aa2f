//! One running QEMU.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixListener;
use std::path::Path;

use aenv_types::MIB;
use async_trait::async_trait;
use serde_json::{Value, json};

use super::api::Api;
use super::command::{self, Origin};
use super::{Qemu, disks, filter, pages};
use crate::error::SAVE_LIMIT;
use crate::jail::Jail;
use crate::spawn::{Descriptors, spawn};
use crate::{
    AdoptError, CallError, Pages, Process, SaveError, Saved, Spec, StartError, Vm, confine, jail,
    tap,
};

const MONITOR: &str = "monitor";
const DEVICES: &str = "devices";

#[derive(Debug)]
pub(crate) struct QemuVm {
    pub(super) process: Process,
    pub(super) api: Api,
    pub(super) memory_address: u64,
}

impl QemuVm {
    /// Starts a QEMU whose vCPUs do not run yet, and connects to its monitor.
    pub(super) async fn spawn(
        qemu: &Qemu,
        spec: &Spec<'_>,
        origin: Origin<'_>,
    ) -> Result<Self, StartError> {
        let jail = spec.jails.create(Path::new("root")).map_err(StartError::Jail)?;
        std::os::unix::fs::chown(&jail.root, spec.uid, spec.uid).map_err(StartError::Jail)?;
        let (confined, memory_bytes) = (spec.uid.is_some(), spec.machine.memory_bytes());
        let memory = origin.memory().map(Path::to_owned);
        let mapped = memory.clone();
        let prepare = move |jail: &Jail| prepare(jail, confined, mapped.as_deref(), memory_bytes);
        let process = spawn(command::build(qemu, spec, origin), jail, spec, prepare).await?;

        let ready = async {
            let mut api = connect(&process).await?;
            disks::limit(&mut api, origin.drives(), process.jail.context.disk_limit).await?;
            Ok((memory_address(&mut api).await?, api))
        };
        let (memory_address, api) = process.explain(ready.await).await?;
        if confined {
            let pid = process.pid();
            let check = move || memory.map_or(Ok(()), |memory| check_memory(pid, &memory));
            confine::finish(&process, check).await.map_err(StartError::Jail)?;
        }
        let platform = qemu.platform.clone();
        process.record(platform, Some(memory_address), None).map_err(StartError::Jail)?;
        Ok(Self { process, api, memory_address })
    }

    /// Reconnects to a QEMU with its guest's memory at `address`, and says if the guest is stopped.
    pub async fn adopt(process: Process, address: u64) -> Result<(Box<dyn Vm>, bool), AdoptError> {
        let asked = async {
            let mut api = connect(&process).await?;
            Ok((api.call("query-status", json!({})).await?, api))
        };
        let (state, api) = process.or_ended(asked.await).await?;
        if matches!(state["status"].as_str(), Some("inmigrate" | "prelaunch")) {
            return Err(AdoptError::NoGuest);
        }
        Ok((Box::new(Self { process, api, memory_address: address }), state["running"] != true))
    }
}

/// The socket listens before QEMU exists, so that nothing has to wait for it to appear.
fn prepare(
    jail: &Jail,
    confined: bool,
    memory: Option<&Path>,
    memory_bytes: u64,
) -> io::Result<Descriptors> {
    let (_dir, monitor) = jail::short_path(&jail.dir, MONITOR)?;
    let given = Descriptors {
        input: memory.map(File::open).transpose()?.map(Into::into),
        more: vec![UnixListener::bind(monitor)?.into(), tap::open()?],
        user: None,
    };
    if confined {
        confine::begin(&jail.root)?;
    }
    filter::install(memory.map(|_| memory_bytes))?;
    Ok(given)
}

/// A QEMU that opened its memory in a way that `filter` does not know could write to it.
fn check_memory(pid: u32, memory: &Path) -> io::Result<()> {
    let identity = |path: &Path| fs::metadata(path).map(|it| (it.dev(), it.ino()));
    let memory = identity(memory)?;
    let open = fs::read_dir(format!("/proc/{pid}/fd"))?.flatten();
    let holders = open.filter(|it| identity(&it.path()).is_ok_and(|file| file == memory));
    if holders.map(|it| it.file_name()).ne(["0"]) {
        return Err(io::Error::other("this QEMU did not take its memory's file read-only"));
    }
    Ok(())
}

async fn connect(process: &Process) -> Result<Api, CallError> {
    let stream = jail::connect(&process.jail.dir, MONITOR).await?;
    let _ = process.monitor.set(stream.as_fd().try_clone_to_owned()?);
    Api::connect(stream).await
}

/// Where the guest's memory starts in QEMU's address space.
async fn memory_address(api: &mut Api) -> Result<u64, CallError> {
    // Firmware overlays the first mebibyte.
    let call = format!("gpa2hva {MIB:#x}");
    let reply = api.call("human-monitor-command", json!({"command-line": call})).await?;
    let digits = reply.as_str().and_then(|text| text.trim().rsplit_once(" is 0x"));
    digits
        .and_then(|(_, digits)| u64::from_str_radix(digits, 16).ok()?.checked_sub(MIB))
        .ok_or_else(|| CallError::Refused { call, message: reply.to_string() })
}

#[async_trait]
impl Vm for QemuVm {
    fn process(&self) -> &Process {
        &self.process
    }

    async fn stop(&mut self) -> Result<(), CallError> {
        self.api.call("stop", json!({})).await.map(drop)
    }

    async fn proceed(&mut self) -> Result<(), CallError> {
        self.api.call("cont", json!({})).await.map(drop)
    }

    async fn save(&mut self, _: bool) -> Result<Saved, SaveError> {
        // `live` would hand the disks over to another process.
        let to = json!({"filename": DEVICES, "live": false});
        self.api.call("xen-save-devices-state", to).await?;
        let devices = self.process.jail.take(DEVICES).map_err(SaveError::Devices)?;

        let (pid, address) = (self.process.pid(), self.memory_address);
        let length = self.process.machine.memory_bytes();
        let scan = tokio::task::spawn_blocking(move || pages::written(pid, address, length));
        let ranges = scan.await.map_err(io::Error::other).flatten().map_err(SaveError::Pages)?;
        Ok(Saved { devices, pages: Pages::InProcess { pid, address, ranges } })
    }

    async fn save_stock(&mut self) -> Result<(), SaveError> {
        let events = json!({"capabilities": [{"capability": "events", "state": true}]});
        self.api.call("migrate-set-capabilities", events).await?;
        // By default it would be held to 128 MiB a second.
        self.api.call("migrate-set-parameters", json!({"max-bandwidth": 1_u64 << 40})).await?;
        let ended = |event: &Value| match event["data"]["status"].as_str()? {
            "completed" => Some(Ok(())),
            "failed" => Some(Err("the save failed".to_owned())),
            _ => None,
        };
        self.api.call_until("migrate", json!({"uri": "file:stock"}), SAVE_LIMIT, ended).await?;
        // It reports the end a moment before it will let the guest go on.
        while self.api.call("query-status", json!({})).await?["status"] == "finish-migrate" {}
        Ok(())
    }
}
