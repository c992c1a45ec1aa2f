//! The requests that start a sandbox and act on one.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::network::Network;
use crate::sandbox::OnFault;

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct NewSandbox {
    /// An id, a name, a snapshot, or an image that begins with its registry's host. The default is
    /// `base`.
    #[serde(rename = "templateID")]
    pub template_id: Option<String>,
    /// An image to start from, in place of a template. The metadata key `aenv.image` does the same.
    pub image: Option<String>,
    /// The timeout, in seconds.
    pub timeout: Option<u32>,
    pub cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    pub memory_mb: Option<u32>,
    /// The size of the root disk, which must be at least the template's.
    #[serde(rename = "diskSizeMB")]
    pub disk_size_mb: Option<u32>,
    pub drives: Option<Vec<Drive>>,
    /// After this long with no request and no work it holds no memory, until its next request.
    /// Zero is never. The default is the server's.
    pub idle_pause_seconds: Option<u32>,
    /// If its VMM, the disk daemon or its host dies: `end`, the default, or `restore`, which
    /// returns it to its last capture, or to what it started from.
    pub on_fault: Option<OnFault>,
    pub metadata: Option<BTreeMap<String, String>>,
    /// Text that a client keeps with the sandbox. Only a key that may use the sandbox can read it.
    pub note: Option<String>,
    pub env_vars: Option<BTreeMap<String, String>>,
    pub auto_pause: Option<bool>,
    pub auto_pause_memory: Option<bool>,
    pub auto_resume: Option<AutoResume>,
    pub paused_retention_seconds: Option<u32>,
    /// False lets anybody who knows the sandbox's id call its agent.
    pub secure: Option<bool>,
    #[serde(rename = "allow_internet_access")]
    pub allow_internet_access: Option<bool>,
    pub network: Option<Network>,
    pub volume_mounts: Option<Vec<VolumeMount>>,
    /// aenv does not support this, and refuses it.
    pub mcp: Option<Value>,
    /// aenv does not support this, and refuses it.
    pub iam: Option<Value>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct AutoResume {
    pub enabled: bool,
}

/// The disk of either another template or a checkpoint, mounted in the sandbox.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Drive {
    pub template: Option<String>,
    pub checkpoint: Option<String>,
    pub path: String,
    /// Writes are the sandbox's own, and are captured with it.
    #[serde(default)]
    pub writable: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct VolumeMount {
    /// The volume's name.
    pub name: String,
    /// An absolute path in the sandbox.
    pub path: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Connect {
    /// The timeout, in seconds. It never shortens a running sandbox's life.
    pub timeout: Option<u32>,
    /// False boots a paused sandbox's disk.
    pub memory: Option<bool>,
    pub cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    pub memory_mb: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Fork {
    /// The children's timeout, in seconds.
    pub timeout: Option<u32>,
    pub count: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Timeout {
    /// The timeout, in seconds from now.
    pub timeout: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Note {
    pub note: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewSnapshot {
    /// With `:tag` or without. A name that exists moves to the new snapshot.
    pub name: Option<String>,
    /// False keeps only the disk.
    pub memory: Option<bool>,
}
