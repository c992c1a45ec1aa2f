//! What the host says to the guest's agent, beside the envd protocol.
//!
//! These routes share envd's port, under `/aenv/`. The proxy never forwards them.

use serde::{Deserialize, Serialize};

use crate::sandbox::Mount;
use crate::{Defaults, SandboxId, TemplateId};

pub const PORT: u16 = 49983;
/// The version of envd whose protocol the agent speaks.
pub const ENVD_VERSION: &str = "0.6.13";

/// The line that the agent prints on the console once it is listening after a boot.
pub const READY_LINE: &str = "aenv: agent ready";
/// Where the initramfs holds the modules to load, uncompressed, in the order of their names.
pub const BOOT_MODULES_DIR: &str = "boot-modules";

/// POST an [`Init`]; answers 204, or 409 if all is done but for a mount whose path is unusable.
pub const INIT_PATH: &str = "/aenv/init";
/// POST; answers 204 once everything that the guest has written is on its disk.
pub const SYNC_PATH: &str = "/aenv/sync";
/// POST; stops every process for good, and answers 204 once the root disk has all their writes.
pub const SETTLE_PATH: &str = "/aenv/settle";
/// GET with `?disk=N`, where 0 is the root and the extra drives follow; answers a tar of what a guest
/// under gVisor has changed on that disk. Every process is stopped until the next [`Init`].
pub const CHANGES_PATH: &str = "/aenv/changes";
/// In that tar, a directory with this attribute replaces the disk's, and a character device with
/// the number 0 removes what has its name. Both are as overlayfs has them.
pub const OPAQUE_XATTR: &str = "trusted.overlay.opaque";
/// POST a [`Compare`]; answers a [`crate::checkpoint::Diff`].
pub const COMPARE_PATH: &str = "/aenv/compare";
/// GET with `?port=N` and `Upgrade: tcp`; answers 101 and then carries a connection to that
/// port on the guest's loopback, or 502 if nothing listens there.
pub const TUNNEL_PATH: &str = "/aenv/tunnel";
/// GET with `?port=N&owner=TEXT`; listens on that port of the guest's loopback, and streams a byte for
/// each connection that waits there. With `inherited` it answers 404 unless that owner had the port.
pub const LISTEN_PATH: &str = "/aenv/listen";
/// GET with `?port=N` and `Upgrade: tcp`; answers 101 and carries a waiting connection, or else 404.
pub const ACCEPT_PATH: &str = "/aenv/accept";
/// GET; answers a [`Usage`].
pub const USAGE_PATH: &str = "/aenv/usage";
/// POST a [`Reclaim`]; answers 204 when it is over. Hanging up ends it early.
pub const RECLAIM_PATH: &str = "/aenv/reclaim";

/// POST the words of a command; answers 204 once PID 1 has been told to become that systemd.
pub const SYSTEMD_PATH: &str = "/aenv/systemd";
/// How the console's line on a module that the kernel asked for in vain begins.
pub const NO_MODULE_LINE: &str = "aenv: cannot load";

/// What a guest under gVisor finds when it starts.
pub mod gvisor {
    /// The first argument of PID 1.
    pub const ARGUMENT: &str = "gvisor";
    /// An empty filesystem, which is saved with the guest's memory.
    pub const CHANGES_DIR: &str = "/changes";
    /// It has a read-only directory for each disk, named by the disk's number.
    pub const DISKS_DIR: &str = "/disks";
    /// The name in such a directory of the disk's root. It is absent if the disk has no filesystem.
    pub const DISK_ROOT: &str = "root";
    /// The host reaches the agent through the guest's loopback, as any process there could. So it
    /// first sends the contents of PID 1's standard input, and gets one byte back.
    pub const PASSWORD_BYTES: usize = 32;
}

pub const MOST_DRIVES: usize = 8;
/// No root disk is this large.
pub const FIRST_DRIVE_BYTES: u64 = 1 << 44;

/// The size of the device for an extra drive, whatever filesystem is at its start.
///
/// A restored guest goes on believing the size that it saw at boot, when the device was empty. The
/// sizes differ because nothing else tells the devices apart under both VMMs.
pub fn drive_bytes(index: usize) -> u64 {
    FIRST_DRIVE_BYTES + index as u64 * crate::MIB
}

/// Sent after every boot and restore, before any user's traffic, and again whenever part of it
/// is out of date. It replaces the previous one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Init {
    /// False if the guest has kept running since the previous one, so its connections are alive.
    pub restored: bool,
    /// Absent while a template is being prepared.
    pub identity: Option<Identity>,
    /// The host's wall clock.
    pub unix_nanos: u64,
    /// Fresh bytes with which to reseed the kernel's generator.
    pub entropy: [u8; 32],
    pub defaults: Defaults,
    /// Certificates in PEM for programs in the guest to trust, for header injection and mirrors.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trust: Option<String>,
    #[serde(default, skip_serializing_if = "Mirrors::is_empty")]
    pub mirrors: Mirrors,
    /// Any other volume that the guest has mounted is detached.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub mounts: Vec<Mount>,
    /// The extra drives, in the order of their devices. Each is mounted once in a boot.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub drives: Vec<DriveMount>,
    #[serde(default)]
    pub purpose: Purpose,
}

/// What a guest was booted for, which decides what the agent adds to the image.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    #[default]
    Sandbox,
    /// The steps of E2B's template API get the files of a sandbox, without the kernel's modules.
    TemplateSteps,
    /// A Dockerfile's steps see the image's own tree, as they do under Docker.
    DockerfileSteps,
}

/// Where package managers go, as URLs that need no quoting.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mirrors {
    pub apt_proxy: Option<String>,
    pub python_index: Option<String>,
    pub npm_registry: Option<String>,
}

impl Mirrors {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DriveMount {
    pub path: String,
    pub writable: bool,
}

/// Asks how two mounted copies of a disk differ.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Compare {
    pub before: String,
    pub after: String,
    /// Only this path of theirs, and what is below it.
    pub below: String,
    /// In seconds since 1970. A file that changed since may have changed again within one tick
    /// of the clock, so its times prove nothing and it is read.
    pub recent: i64,
}

/// Asks an idle guest to free its cached files, and to report what is free.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reclaim {
    /// Free all of the cache at once, and not only what stays unused for a while.
    pub urgent: bool,
    /// The smallest block to report is two to the power of this many pages.
    pub order: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub sandbox: SandboxId,
    pub template: TemplateId,
}

/// The guest's own account of what it uses. Sizes are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    /// The use of all vCPUs together, from 0 to 100, since the previous request or [`Init`].
    pub cpu_percent: f32,
    pub memory_used: u64,
    pub memory_cache: u64,
    pub memory_total: u64,
    pub disk_used: u64,
    pub disk_total: u64,
}
