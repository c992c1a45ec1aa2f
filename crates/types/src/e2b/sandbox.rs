//! A sandbox as replies show it.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::network::Network;
use super::requests::VolumeMount;
use crate::RuntimeKind;
use crate::agent::ENVD_VERSION;
use crate::sandbox::{LogLevel, Mount, OnFault, OnTimeout, Sandbox};

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Identity {
    #[serde(rename = "sandboxID")]
    pub sandbox_id: String,
    #[serde(rename = "templateID")]
    pub template_id: String,
    #[serde(rename = "clientID")]
    pub client_id: String,
    pub envd_version: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub alias: Option<String>,
}

impl Identity {
    fn of(sandbox: &Sandbox) -> Self {
        Self {
            sandbox_id: sandbox.id.to_string(),
            template_id: sandbox.template.to_string(),
            client_id: "aenv".into(),
            envd_version: ENVD_VERSION.into(),
            alias: sandbox.alias.clone(),
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Access {
    /// Always given: without it an SDK would send the sandbox's traffic to E2B's own hosts.
    pub domain: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub envd_access_token: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub traffic_access_token: Option<String>,
}

impl Access {
    fn of(domain: &str, sandbox: &Sandbox) -> Self {
        Self {
            domain: domain.into(),
            envd_access_token: sandbox.settings.agent_token.clone(),
            traffic_access_token: sandbox.settings.ingress.token.clone(),
        }
    }
}

/// What a client needs in order to use a sandbox.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = Sandbox)]
pub struct Started {
    #[serde(flatten)]
    pub identity: Identity,
    #[serde(flatten)]
    pub access: Access,
}

impl Started {
    pub fn of(domain: &str, sandbox: &Sandbox) -> Self {
        Self { identity: Identity::of(sandbox), access: Access::of(domain, sandbox) }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = ListedSandbox)]
#[serde(rename_all = "camelCase")]
pub struct Listed {
    #[serde(flatten)]
    pub identity: Identity,
    pub state: Status,
    pub started_at: DateTime<Utc>,
    pub end_at: DateTime<Utc>,
    pub cpu_count: u32,
    #[serde(rename = "memoryMB")]
    pub memory_mb: u32,
    #[serde(rename = "diskSizeMB")]
    pub disk_size_mb: u32,
    pub metadata: BTreeMap<String, String>,
    pub volume_mounts: Vec<VolumeMount>,
    /// It is running, but holds no memory until its next request.
    pub asleep: bool,

    pub on_fault: OnFault,
    /// How often a fault has returned it to its last capture.
    pub rollbacks: u32,
    /// The id of the first sandbox that it descends from, or its own.
    #[serde(rename = "treeID")]
    pub tree_id: String,
    pub paused_retention_seconds: Option<u32>,
    pub expires_at: Option<DateTime<Utc>>,
}

impl Listed {
    pub fn of(sandbox: &Sandbox) -> Self {
        let mount = |it: &Mount| VolumeMount { name: it.name.clone(), path: it.path.clone() };
        Self {
            identity: Identity::of(sandbox),
            state: if sandbox.pause().is_some() { Status::Paused } else { Status::Running },
            started_at: sandbox.started_at,
            end_at: sandbox.pause().map_or(sandbox.end_at, |pause| pause.at),
            cpu_count: sandbox.machine.cpus,
            memory_mb: sandbox.machine.memory_mib,
            disk_size_mb: sandbox.machine.disk_mib,
            metadata: sandbox.settings.metadata.clone(),
            volume_mounts: sandbox.settings.mounts.iter().map(mount).collect(),
            asleep: sandbox.is_asleep(),
            on_fault: sandbox.settings.on_fault,
            rollbacks: sandbox.rollbacks,
            tree_id: sandbox.tree().to_string(),
            paused_retention_seconds: sandbox.settings.retention_seconds,
            expires_at: sandbox.expires_at(),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = SandboxDetail)]
#[serde(rename_all = "camelCase")]
pub struct Detail {
    #[serde(flatten)]
    pub listed: Listed,
    #[serde(flatten)]
    pub access: Access,
    pub allow_internet_access: Option<bool>,
    pub network: Network,
    pub lifecycle: Lifecycle,
    /// What runs it, or last did. `qemu-emulated` is slow, and is no security boundary.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub runtime: Option<RuntimeKind>,
    /// `full` or `filesystem`, while it is paused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pause_mode: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Lifecycle {
    /// `kill` or `pause`.
    pub on_timeout: String,
    pub auto_resume: bool,
}

impl Detail {
    pub fn without_secrets(self) -> Self {
        let access = Access { envd_access_token: None, traffic_access_token: None, ..self.access };
        Self { access, note: None, network: self.network.without_values(), ..self }
    }

    pub fn of(domain: &str, sandbox: &Sandbox) -> Self {
        let settings = &sandbox.settings;
        let on_timeout =
            if settings.on_timeout == OnTimeout::Kill { "kill" } else { "pause" }.into();
        Self {
            listed: Listed::of(sandbox),
            access: Access::of(domain, sandbox),
            allow_internet_access: settings.outbound.internet,
            network: Network::of(settings),
            lifecycle: Lifecycle { on_timeout, auto_resume: settings.auto_resume },
            runtime: sandbox.runtime,
            note: settings.note.clone(),
            pause_mode: sandbox
                .pause()
                .map(|pause| if pause.memory { "full" } else { "filesystem" }.into()),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Running,
    Paused,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Logs {
    /// The same entries, each as a line of JSON.
    pub logs: Vec<LogLine>,
    pub log_entries: Vec<LogEntry>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = SandboxLogLine)]
pub struct LogLine {
    pub timestamp: DateTime<Utc>,
    pub line: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = SandboxLogEntry)]
pub struct LogEntry {
    pub timestamp: DateTime<Utc>,
    pub level: LogLevel,
    pub message: String,
    pub fields: BTreeMap<String, String>,
}

/// One sample of a guest's usage, by its own account. Sizes are in bytes.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Metric {
    pub timestamp: DateTime<Utc>,
    pub timestamp_unix: i64,
    pub cpu_count: u32,
    pub cpu_used_pct: f32,
    pub mem_used: u64,
    pub mem_total: u64,
    pub mem_cache: u64,
    pub disk_used: u64,
    pub disk_total: u64,
}
