//! What a snapshot is made of.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{BlobId, MIB, SnapshotId, Time};

/// An immutable disk, and the memory of the same instant if the snapshot has any.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    /// The format of this document; see [`Manifest::VERSION`].
    pub version: u32,
    pub id: SnapshotId,
    /// The capture before this one. It is lineage only: the layer lists are complete.
    pub parent: Option<SnapshotId>,
    pub machine: Machine,
    pub defaults: Defaults,
    /// The disk's layers, bottom first.
    pub disk: Vec<BlobId>,
    /// Absent in a snapshot that restores by booting its disk.
    pub memory: Option<Memory>,
    /// Further disks, in the order in which the guest has them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub drives: Vec<Drive>,
    /// What a start and a first command read, so that a cold node can fetch it ahead.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prefetch: Option<BlobId>,
}

/// A disk besides the root's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Drive {
    /// Bottom first. In a template's snapshot there are none: each sandbox puts in its own.
    pub layers: Vec<BlobId>,
    /// Where the guest mounts it.
    pub path: String,
    pub writable: bool,
}

impl Manifest {
    pub const VERSION: u32 = 1;

    /// Every blob that a restore reads.
    pub fn blobs(&self) -> impl Iterator<Item = &BlobId> {
        let memory =
            self.memory.iter().flat_map(|m| m.layers.iter().chain([&m.devices, &m.system.modules]));
        let drives = self.drives.iter().flat_map(|drive| &drive.layers);
        self.disk.iter().chain(drives).chain(memory).chain(&self.prefetch)
    }

    /// The layers of the disk, of each drive and of the memory.
    pub fn stacks_mut(&mut self) -> impl Iterator<Item = &mut Vec<BlobId>> {
        let drives = self.drives.iter_mut().map(|drive| &mut drive.layers);
        let memory = self.memory.iter_mut().map(|memory| &mut memory.layers);
        [&mut self.disk].into_iter().chain(drives).chain(memory)
    }
}

/// The running half of a snapshot.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Memory {
    /// The memory's layers, bottom first.
    pub layers: Vec<BlobId>,
    /// The bottom layers that its guest mapped in common with its siblings. A restore may map the
    /// same, and write the rest in. It counts only while it is a prefix of `layers`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub shared: Vec<BlobId>,
    /// The VMM's device state.
    pub devices: BlobId,
    pub platform: Platform,
    pub system: System,
    /// The guest has had volumes, and would wait for good if nothing answered its calls to them.
    #[serde(default)]
    pub had_volumes: bool,
    /// When such a guest was stopped. What it has cached of a file that changed later is stale.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub volumes_as_of: Option<Time>,
}

/// What aenv adds to an image at boot.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct System {
    /// The kernel's release.
    pub kernel: String,
    /// The one layer of the read-only drive that holds the kernel's modules.
    pub modules: BlobId,
    pub modules_bytes: u64,
    /// The agent's digest.
    pub agent: String,
}

/// What decides whether saved memory loads.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
pub struct Platform {
    pub runtime: RuntimeKind,
    /// The part of the VMM's version that decides the format of its device state.
    pub version: String,
    pub cpu: String,
    #[serde(default, skip_serializing_if = "crate::HostTraits::is_empty")]
    pub host: crate::HostTraits,
}

impl Platform {
    /// Whether memory that was saved on `saved` loads here.
    pub fn loads(&self, saved: &Self) -> bool {
        (self.runtime, &self.version, &self.cpu) == (saved.runtime, &saved.version, &saved.cpu)
            && self.host.covers(&saved.host)
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} on {}{}", self.runtime, self.version, self.cpu, self.host)
    }
}

/// What runs a guest: a VMM with its accelerator, or gVisor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "kebab-case")]
pub enum RuntimeKind {
    Firecracker,
    QemuKvm,
    QemuEmulated,
    Gvisor,
}

impl RuntimeKind {
    /// Whether a guest is a virtual machine, with Linux as its kernel and block devices as its disks.
    /// Any other guest reads a disk as a tree of files, and keeps its changes with its memory.
    pub fn is_vm(self) -> bool {
        self != Self::Gvisor
    }

    /// The size of the file that the layers of a guest's memory make. It is sparse.
    pub fn memory_file_bytes(self, machine: Machine) -> u64 {
        if self.is_vm() { machine.memory_bytes() } else { 1 << 40 }
    }
}

impl fmt::Display for RuntimeKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// The size of a guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Machine {
    pub cpus: u32,
    pub memory_mib: u32,
    pub disk_mib: u32,
}

impl Machine {
    pub fn memory_bytes(self) -> u64 {
        u64::from(self.memory_mib) * MIB
    }

    pub fn disk_bytes(self) -> u64 {
        u64::from(self.disk_mib) * MIB
    }
}

impl Default for Machine {
    fn default() -> Self {
        Self { cpus: 1, memory_mib: 512, disk_mib: 64 * 1024 }
    }
}

/// What a template asks of its guests, and what a command gets unless it asks for something else.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Defaults {
    /// In any form that Docker's `USER` takes. Absent means root.
    pub user: Option<String>,
    /// Absent means the user's home.
    pub workdir: Option<String>,
    pub env: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub startup: Option<Startup>,
    /// The template needs a real kernel, as Docker and modules do.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub vm: bool,
    /// The image's `SHELL` and `ONBUILD` instructions, for the Dockerfiles that build on it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub shell: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub on_build: Vec<String>,
    /// The image's `ENTRYPOINT` and `CMD`, for containers and for builds. A boot runs only `startup`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub entrypoint: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cmd: Vec<String>,
}

impl Defaults {
    /// Whether its guests must be virtual machines. An image's own init always needs one.
    pub fn needs_vm(&self) -> bool {
        self.vm || self.startup.as_ref().is_some_and(|startup| startup.init().is_some())
    }
}

/// Shell scripts that bring up a template's own services after a cold boot.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Startup {
    /// Runs in the background.
    #[serde(default)]
    pub command: String,
    /// Is repeated until it exits with 0, and only then is the template captured.
    #[serde(default)]
    pub ready: String,
    /// Variables that these two scripts get and other commands do not.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub env: BTreeMap<String, String>,
}

impl Startup {
    const INITS: [&str; 4] =
        ["/sbin/init", "/usr/sbin/init", "/lib/systemd/systemd", "/usr/lib/systemd/systemd"];

    /// The words of a command that is the image's init, and so must be PID 1.
    pub fn init(&self) -> Option<Vec<String>> {
        let mut words: Vec<String> =
            serde_json::from_str(&self.command).unwrap_or_else(|_| vec![self.command.clone()]);
        // Docker's shell form.
        if let [_, flag, script] = &words[..]
            && flag == "-c"
        {
            words = vec![script.clone()];
        }
        let program = words.first_mut()?;
        *program = program.trim().trim_start_matches("exec ").to_owned();
        Self::INITS.contains(&program.as_str()).then_some(words)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_init_is_known_in_each_form_of_a_command() {
        let init = |text: &str| Startup { command: text.into(), ..Startup::default() }.init();
        for text in ["/sbin/init", "exec /sbin/init\n", r#"["/bin/sh", "-c", "/sbin/init"]"#] {
            assert_eq!(init(text).unwrap(), ["/sbin/init"], "{text}");
        }
        assert_eq!(init(r#"["/lib/systemd/systemd", "--unit=a"]"#).unwrap()[1], "--unit=a");
        for text in ["", "[]", "/sbin/init-db", "echo /sbin/init"] {
            assert_eq!(init(text), None, "{text}");
        }
    }
}
