//! What `runsc boot` is told: its arguments, the container's description and its network.

use std::net::Ipv4Addr;
use std::process::Command;

use aenv_types::Machine;
use aenv_types::agent::gvisor::{ARGUMENT, CHANGES_DIR, DISKS_DIR};
use aenv_types::network::{GATEWAY_ADDRESS, GATEWAY_MAC, GUEST_ADDRESS, GUEST_MAC, PREFIX_LENGTH};
use serde_json::{Value, json};

pub(super) const CONTAINER: &str = "sandbox";
/// A link in the jail to the program, which its user could not reach by its path.
pub(super) const PROGRAM: &str = "runsc";
/// In the jail, which is the guest's first root.
pub(super) const INIT: &str = "init";

/// The descriptors that the process starts with, in this order. The disks' sockets follow.
pub(super) const PROGRAM_FD: usize = 3;
const SPEC_FD: usize = 4;
const CONTROL_FD: usize = 5;
const READY_FD: usize = 6;
pub(super) const CHANGES_FD: usize = 7;
const STREAM_FDS: [usize; 3] = [8, 9, 10];
const FIRST_DISK_FD: usize = 11;

/// The guest's root may do anything, as it may in a VM. These mean nothing to the host.
const CAPABILITIES: &str = "AUDIT_CONTROL AUDIT_READ AUDIT_WRITE BLOCK_SUSPEND CHOWN DAC_OVERRIDE \
    DAC_READ_SEARCH FOWNER FSETID IPC_LOCK IPC_OWNER KILL LEASE LINUX_IMMUTABLE MAC_ADMIN MAC_OVERRIDE \
    MKNOD NET_ADMIN NET_BIND_SERVICE NET_BROADCAST NET_RAW SETFCAP SETGID SETPCAP SETUID SYSLOG \
    SYS_ADMIN SYS_BOOT SYS_CHROOT SYS_MODULE SYS_NICE SYS_PACCT SYS_PTRACE SYS_RAWIO SYS_RESOURCE \
    SYS_TIME SYS_TTY_CONFIG WAKE_ALARM";

/// The kernel runs on `threads` threads at once. A guest that boots sees that many processors, and
/// one that is restored sees as many as it had.
pub(super) fn build(machine: Machine, threads: u32, disks: usize) -> Command {
    let mut command = Command::new(format!("./{PROGRAM}"));
    // The kernel opens the disks' files itself, and nothing else ever changes them.
    command.args([
        "--network=sandbox",
        "--net-raw",
        "--directfs",
        "--file-access-mounts=exclusive",
    ]);
    // The stacks of all its threads would push the cause of a panic off the console.
    command.args(["--traceback=single", "boot", "--bundle=/", "--product-name=aenv"]);
    let memory = machine.memory_bytes();
    command.args([
        format!("--cpu-num={threads}"),
        format!("--total-memory={memory}"),
        // Half of this is the size of a tmpfs.
        format!("--total-host-memory={memory}"),
        format!("--spec-fd={SPEC_FD}"),
        format!("--controller-fd={CONTROL_FD}"),
        format!("--start-sync-fd={READY_FD}"),
        format!("--gofer-filestore-fds={CHANGES_FD}"),
        format!("--gofer-mount-confs=lisafs:none,none:anon{}", ",lisafs:none".repeat(disks)),
    ]);
    command.args(STREAM_FDS.map(|fd| format!("--stdio-fds={fd}")));
    // The first is for the jail. Each has its other end after it, which keeps it from hanging up.
    command.args((0..=disks).map(|disk| format!("--io-fds={}", FIRST_DISK_FD + 2 * disk)));
    command.arg(CONTAINER);
    command
}

/// The guest may write `room` bytes.
pub(super) fn container(disks: usize, room: u64) -> Value {
    let bind = |at: String, option: String| json!({"destination": at, "type": "bind", "source": at, "options": [option]});
    let changes = bind(CHANGES_DIR.into(), format!("size={}", room.max(1 << 20)));
    let disks = (0..disks).map(|disk| bind(format!("{DISKS_DIR}/{disk}"), "ro".into()));
    let all = Vec::from_iter(CAPABILITIES.split_whitespace().map(|name| format!("CAP_{name}")));
    json!({
        "ociVersion": "1.0.0",
        "root": {"path": "/", "readonly": true},
        "process": {
            "args": [format!("/{INIT}"), ARGUMENT],
            "cwd": "/",
            "capabilities": {"bounding": all, "effective": all, "permitted": all},
        },
        "mounts": Vec::from_iter([changes].into_iter().chain(disks)),
    })
}

/// The network is not part of a checkpoint, and every guest has the same.
pub(super) fn network() -> Value {
    let mask = |length: u8| u32::MAX.checked_shl((32 - length).into()).unwrap_or(0);
    let range = |address: Ipv4Addr, length| json!({"IP": Ipv4Addr::from_bits(address.to_bits() & mask(length)), "Mask": mask(length).to_be_bytes()});
    let whole = [u8::MAX; 16];
    json!({
        "LoopbackLinks": [{
            "Name": "lo",
            "Addresses": [{"Address": "127.0.0.1", "PrefixLen": 8}, {"Address": "::1", "PrefixLen": 128}],
            "Routes": [{"Destination": range(Ipv4Addr::LOCALHOST, 8)}, {"Destination": {"IP": "::1", "Mask": whole}}],
        }],
        "FDBasedLinks": [{
            "Name": "eth0",
            "MTU": 1500,
            "LinkAddress": GUEST_MAC,
            "Addresses": [{"Address": GUEST_ADDRESS, "PrefixLen": PREFIX_LENGTH}],
            "Routes": [{"Destination": range(GUEST_ADDRESS, PREFIX_LENGTH)}],
            "Neighbors": [{"IP": GATEWAY_ADDRESS, "HardwareAddr": GATEWAY_MAC}],
            "RXChecksumOffload": true,
            "NumChannels": 1,
            "ProcessorsPerChannel": 1,
        }],
        "Defaultv4Gateway": {
            "Name": "eth0",
            "Route": {"Destination": range(Ipv4Addr::UNSPECIFIED, 0), "Gateway": GATEWAY_ADDRESS},
        },
        // A checkpoint resets the connections that leave the guest. Without this, it would fail.
        "DisconnectOk": true,
    })
}
