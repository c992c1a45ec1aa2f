//! QEMU's command line. The devices and their order are part of every saved state.

use std::path::Path;
use std::process::Command;

use aenv_types::network::guest_mac;
use serde_json::json;

use super::{Accelerator, Qemu, disks};
use crate::{Boot, Files, Known, Spec, cpu, kernel};

pub(super) const MACHINE: &str = "microvm";

#[derive(Clone, Copy)]
pub(super) enum Origin<'a> {
    Boot { files: &'a Files<'a>, boot: &'a Boot },
    Restore(Known<'a>),
}

impl<'a> Origin<'a> {
    pub fn memory(self) -> Option<&'a Path> {
        match self {
            Self::Restore(Known::Everything { memory, .. } | Known::Shared { memory, .. }) => {
                Some(memory)
            }
            Self::Boot { .. } => None,
        }
    }

    pub fn drives(self) -> usize {
        match self {
            Self::Boot { files, .. } | Self::Restore(Known::Everything { files, .. }) => {
                files.drives.len()
            }
            Self::Restore(Known::Shared { .. }) => 0,
        }
    }
}

/// It must be given the monitor's listening socket as descriptor 3, and the tap as 4.
pub(super) fn build(qemu: &Qemu, spec: &Spec<'_>, origin: Origin<'_>) -> Command {
    let mut command = Command::new(&qemu.binary);
    command.args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"]);
    command.args(["-chardev", "socket,id=monitor,fd=3,server=on,wait=off"]);
    command.args(["-mon", "chardev=monitor,mode=control"]);
    command.args(["-chardev", "file,id=console,path=/proc/self/fd/1,append=on"]);
    command.args(["-serial", "chardev:console"]);
    // Each thread has one request with the disk daemon, so this is a guest's share of its queue.
    command.args(["-object", "main-loop,id=main,thread-pool-max=16"]);
    add_machine(&mut command, qemu, spec);
    add_devices(&mut command, spec, origin);
    add_origin(&mut command, qemu, spec, origin);
    if let Some(uid) = spec.uid {
        add_confinement(&mut command, qemu, uid);
    }
    command
}

fn add_machine(command: &mut Command, qemu: &Qemu, spec: &Spec<'_>) {
    // An emulated kernel hangs at boot without the PIT. There must be no PIC: neither the firmware
    // nor Linux sets it up, so the PIT's first tick would reach a quick boot as a divide error.
    let machine = "memory-backend=ram,pit=on,pic=off,rtc=on,suppress-vmdesc=on";
    command.arg("-machine").arg(format!("{MACHINE},{machine}"));
    command.arg("-accel").arg(match qemu.accelerator {
        Accelerator::Kvm => "kvm",
        Accelerator::Emulation => "tcg,tb-size=256",
    });
    command.args(["-cpu", &qemu.cpu, "-smp", &spec.machine.cpus.to_string()]);
    command.args(["-m", &format!("{}M", spec.machine.memory_mib)]);
}

fn add_devices(command: &mut Command, spec: &Spec<'_>, origin: Origin<'_>) {
    command.args(["-global", "virtio-mmio.force-legacy=false"]);
    match origin {
        Origin::Boot { files, .. } | Origin::Restore(Known::Everything { files, .. }) => {
            disks::add(command, files);
        }
        Origin::Restore(Known::Shared { modules, .. }) => {
            disks::add_without_root(command, spec.machine, modules);
        }
    }
    let card = format!("virtio-net-device,netdev=net,mac={},guest_announce=off", guest_mac());
    command.args(["-netdev", "tap,id=net,fd=4", "-device", &card]);
    command.args(["-device", "virtio-balloon-device,free-page-reporting=on"]);
}

fn add_origin(command: &mut Command, qemu: &Qemu, spec: &Spec<'_>, origin: Origin<'_>) {
    let size = spec.machine.memory_bytes();
    let memory = match origin {
        Origin::Boot { boot, .. } => {
            // The guest waits until its VMM is confined.
            command.arg("-S").arg("-kernel").arg(&boot.kernel).arg("-initrd").arg(&boot.initramfs);
            command.arg("-append").arg(kernel_arguments(qemu));
            json!({"qom-type": "memory-backend-ram", "id": "ram", "size": size})
        }
        Origin::Restore(Known::Everything { memory, .. } | Known::Shared { memory, .. }) => {
            command.args(["-incoming", "defer"]);
            // The balloon refuses a backend that is `readonly`. See `filter`.
            json!({
                "qom-type": "memory-backend-file", "id": "ram", "size": size,
                "mem-path": memory.to_string_lossy(), "share": false,
            })
        }
    };
    command.arg("-object").arg(memory.to_string());
}

fn kernel_arguments(qemu: &Qemu) -> String {
    let arguments = format!("{} reboot=t", kernel::ARGUMENTS);
    match qemu.accelerator {
        Accelerator::Kvm => arguments,
        // Measuring the counter against the PIT fails when the host is busy, so it is told.
        // An emulator does not speculate, so mitigations would only cost time.
        Accelerator::Emulation => {
            let khz = qemu.counter_khz.get_or_init(cpu::counter_khz);
            format!("{arguments} tsc=reliable tsc_early_khz={khz} mitigations=off")
        }
    }
}

/// QEMU opens its files first, and gives up root and the filesystem before the guest runs.
fn add_confinement(command: &mut Command, qemu: &Qemu, uid: u32) {
    command.args(["-sandbox", "on,obsolete=deny,spawn=deny,resourcecontrol=deny"]);
    if qemu.version >= (9, 1) {
        command.arg("-run-with").arg(format!("chroot=.,user={uid}:{uid}"));
    } else {
        command.args(["-run-with", "chroot=.", "-runas", &format!("{uid}:{uid}")]);
    }
}
