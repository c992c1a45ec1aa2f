//! QEMU's disks, given on its command line or after it has started.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::Path;
use std::process::Command;

use aenv_types::Machine;
use serde_json::{Value, json};

use super::api::Api;
use crate::{CallError, DiskLimit, Files, StartError};

const ROOT: &str = "disk";
const MODULES: &str = "modules";

pub(super) fn add(command: &mut Command, files: &Files<'_>) {
    add_file(command, ROOT, files.disk);
    add_file(command, MODULES, files.modules);
    for (index, drive) in files.drives.iter().enumerate() {
        add_file(command, &drive_name(index), drive);
    }
}

/// The root disk is a stand-in of the right size until [`give_root`].
pub(super) fn add_without_root(command: &mut Command, machine: Machine, modules: &Path) {
    let stand_in = json!({"driver": "null-co", "size": machine.disk_bytes()});
    add_device(command, ROOT, &json!({"driver": "raw", "node-name": ROOT, "file": stand_in}));
    add_file(command, MODULES, modules);
}

/// QEMU has left the host's filesystem by now, so it is handed a descriptor.
pub(super) async fn give_root(api: &mut Api, path: &Path) -> Result<(), StartError> {
    let path = path.to_owned();
    let opened = tokio::task::spawn_blocking(move || {
        let is_device = is_device(&path);
        let direct = if is_device { libc::O_DIRECT } else { 0 };
        Ok((File::options().read(true).write(true).custom_flags(direct).open(path)?, is_device))
    });
    let (file, is_device) =
        opened.await.map_err(io::Error::other).flatten().map_err(StartError::Files)?;
    let reopen = json!({"options": [{"driver": "raw", "node-name": ROOT, "file": "given"}]});
    let calls = [
        ("add-fd", json!({"fdset-id": 1})),
        ("blockdev-add", node("given", "/dev/fdset/1", is_device)),
        ("blockdev-reopen", reopen),
    ];
    Ok(api.call_all(&calls, file.as_fd()).await?)
}

pub(super) async fn limit(api: &mut Api, drives: usize, limit: DiskLimit) -> Result<(), CallError> {
    if limit == DiskLimit::default() {
        return Ok(());
    }
    let [bytes, operations] = limit.rates();
    for name in std::iter::once(ROOT.to_owned()).chain((0..drives).map(drive_name)) {
        let rates = json!({
            "id": name, "bps": bytes, "bps_rd": 0, "bps_wr": 0,
            "iops": operations, "iops_rd": 0, "iops_wr": 0,
        });
        api.call("block_set_io_throttle", rates).await?;
    }
    Ok(())
}

fn drive_name(index: usize) -> String {
    format!("drive{index}")
}

fn is_device(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|metadata| metadata.file_type().is_block_device())
}

fn node(name: &str, file: &str, is_device: bool) -> Value {
    json!({
        "driver": if is_device { "host_device" } else { "file" },
        "node-name": name, "filename": file, "read-only": name == MODULES, "locking": "off",
        // A device's cache would hold a copy of the layers for each guest.
        "cache": {"direct": is_device},
        // Other guests are using the modules drive's cached pages.
        "drop-cache": false,
    })
}

fn add_file(command: &mut Command, name: &str, path: &Path) {
    add_device(command, name, &node(name, &path.to_string_lossy(), is_device(path)));
}

fn add_device(command: &mut Command, name: &str, node: &Value) {
    command.arg("-blockdev").arg(node.to_string());
    // The default for a full host disk is to stop the guest and tell nobody. Discarding and zeroing
    // would punch holes, which `filter` turns into nothing. Firecracker has neither.
    let options = "werror=report,discard=off,write-zeroes=off";
    command.arg("-device").arg(format!("virtio-blk-device,id={name},drive={name},{options}"));
}
