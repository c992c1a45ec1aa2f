//! One running QEMU.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use aenv_types::MIB;
use async_trait::async_trait;
use serde_json::{Value, json};

use super::api::Api;
use super::command::{self, Origin};
use super::{Qemu, filter, pages};
use crate::error::SAVE_LIMIT;
use crate::jail::{Jail, with_short_path};
use crate::{CallError, Pages, Process, SaveError, Saved, Spec, StartError, Vm};

const MONITOR: &str = "monitor";
const DEVICES: &str = "devices";

#[derive(Debug)]
pub(super) struct QemuVm {
    pub process: Process,
    pub api: Api,
    pub memory_address: u64,
    memory_bytes: u64,
}

impl QemuVm {
    pub async fn spawn(
        qemu: &Qemu,
        spec: &Spec<'_>,
        origin: Origin<'_>,
    ) -> Result<Self, StartError> {
        let jail = spec.jails.create(Path::new("root")).map_err(StartError::Jail)?;
        std::os::unix::fs::chown(&jail.root, spec.uid, spec.uid).map_err(StartError::Jail)?;
        let (listener, monitor) = monitor_socket(&jail).map_err(StartError::Jail)?;
        let mut command = command::build(qemu, spec, origin);
        command.stdin(listener);
        let memory_bytes = spec.machine.memory_bytes();
        let maps_file = matches!(origin, Origin::Restore(_));
        let prepare = move || if maps_file { filter::install(memory_bytes) } else { Ok(()) };
        let process = Process::spawn(command, jail, spec.namespace, prepare).await?;

        let ready = async {
            let mut api = Api::connect(monitor).await?;
            Ok((memory_address(&mut api).await?, api))
        };
        match ready.await {
            Ok((memory_address, api)) => Ok(Self { process, api, memory_address, memory_bytes }),
            Err(error) => Err(process.explain(error).await),
        }
    }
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

/// Connects before QEMU exists, so that nothing has to wait for its socket to appear.
fn monitor_socket(jail: &Jail) -> io::Result<(OwnedFd, tokio::net::UnixStream)> {
    with_short_path(&jail.dir, MONITOR, |path| {
        let listener = UnixListener::bind(path)?;
        let stream = UnixStream::connect(path)?;
        stream.set_nonblocking(true)?;
        Ok((listener.into(), tokio::net::UnixStream::from_std(stream)?))
    })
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

    async fn save(&mut self) -> Result<Saved, SaveError> {
        // `live` would hand the disks over to another process.
        let to = json!({"filename": DEVICES, "live": false});
        self.api.call("xen-save-devices-state", to).await?;
        let devices = self.process.jail.take(DEVICES).map_err(SaveError::Devices)?;

        let (pid, address, length) = (self.process.pid(), self.memory_address, self.memory_bytes);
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
