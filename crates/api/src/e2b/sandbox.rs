//! A sandbox as replies show it.

use std::collections::BTreeMap;

use aenv_types::Time;
use aenv_types::agent::ENVD_VERSION;
use aenv_types::sandbox::{OnFault, OnTimeout, Sandbox};
use serde::Serialize;
use utoipa::ToSchema;

use super::network::Network;
use super::volumes::VolumeMount;
use crate::state::Api;

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct Identity {
    #[serde(rename = "sandboxID")]
    sandbox_id: String,
    #[serde(rename = "templateID")]
    template_id: String,
    #[serde(rename = "clientID")]
    client_id: &'static str,
    envd_version: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    alias: Option<String>,
}

impl Identity {
    fn of(sandbox: &Sandbox) -> Self {
        Self {
            sandbox_id: sandbox.id.to_string(),
            template_id: sandbox.template.to_string(),
            client_id: "aenv",
            envd_version: ENVD_VERSION,
            alias: sandbox.alias.clone(),
        }
    }
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct Access {
    /// Always given: without it an SDK would send the sandbox's traffic to E2B's own hosts.
    domain: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    envd_access_token: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    traffic_access_token: Option<String>,
}

impl Access {
    fn of(api: &Api, sandbox: &Sandbox) -> Self {
        Self {
            domain: api.info.domain.clone(),
            envd_access_token: sandbox.settings.agent_token.clone(),
            traffic_access_token: sandbox.settings.ingress.token.clone(),
        }
    }
}

/// What a client needs in order to use a sandbox.
#[derive(Serialize, ToSchema)]
#[schema(as = Sandbox)]
pub(crate) struct Started {
    #[serde(flatten)]
    identity: Identity,
    #[serde(flatten)]
    access: Access,
}

impl Started {
    pub fn of(api: &Api, sandbox: &Sandbox) -> Self {
        Self { identity: Identity::of(sandbox), access: Access::of(api, sandbox) }
    }
}

#[derive(Serialize, ToSchema)]
#[schema(as = ListedSandbox)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Listed {
    #[serde(flatten)]
    identity: Identity,
    /// `running` or `paused`.
    state: &'static str,
    #[schema(value_type = String, format = DateTime)]
    started_at: Time,
    #[schema(value_type = String, format = DateTime)]
    end_at: Time,
    cpu_count: u32,
    #[serde(rename = "memoryMB")]
    memory_mb: u32,
    #[serde(rename = "diskSizeMB")]
    disk_size_mb: u32,
    metadata: BTreeMap<String, String>,
    volume_mounts: Vec<VolumeMount>,
    /// It is running, but holds no memory until its next request.
    asleep: bool,
    /// `end` or `restore`.
    #[schema(value_type = String)]
    on_fault: OnFault,
    /// How often a fault has returned it to its last capture.
    rollbacks: u32,
    /// The id of the first sandbox that it descends from, or its own.
    #[serde(rename = "treeID")]
    tree_id: String,
    paused_retention_seconds: Option<u32>,
    #[schema(value_type = Option<String>, format = DateTime)]
    expires_at: Option<Time>,
}

impl Listed {
    pub fn of(sandbox: &Sandbox) -> Self {
        Self {
            identity: Identity::of(sandbox),
            state: if sandbox.pause().is_some() { "paused" } else { "running" },
            started_at: sandbox.started_at,
            end_at: sandbox.pause().map_or(sandbox.end_at, |pause| pause.at),
            cpu_count: sandbox.machine.cpus,
            memory_mb: sandbox.machine.memory_mib,
            disk_size_mb: sandbox.machine.disk_mib,
            metadata: sandbox.settings.metadata.clone(),
            volume_mounts: sandbox.settings.mounts.iter().map(VolumeMount::of).collect(),
            asleep: sandbox.is_asleep(),
            on_fault: sandbox.settings.on_fault,
            rollbacks: sandbox.rollbacks,
            tree_id: sandbox.tree().to_string(),
            paused_retention_seconds: sandbox.settings.retention_seconds,
            expires_at: sandbox.expires_at(),
        }
    }
}

#[derive(Serialize, ToSchema)]
#[schema(as = SandboxDetail)]
#[serde(rename_all = "camelCase")]
pub(super) struct Detail {
    #[serde(flatten)]
    listed: Listed,
    #[serde(flatten)]
    access: Access,
    allow_internet_access: Option<bool>,
    network: Network,
    lifecycle: Lifecycle,
    /// `full` or `filesystem`, while it is paused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pause_mode: Option<&'static str>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct Lifecycle {
    /// `kill` or `pause`.
    on_timeout: &'static str,
    auto_resume: bool,
}

impl Detail {
    pub fn without_secrets(self) -> Self {
        let access = Access { envd_access_token: None, traffic_access_token: None, ..self.access };
        Self { access, network: self.network.without_values(), ..self }
    }

    pub fn of(api: &Api, sandbox: &Sandbox) -> Self {
        let settings = &sandbox.settings;
        let on_timeout = if settings.on_timeout == OnTimeout::Kill { "kill" } else { "pause" };
        Self {
            listed: Listed::of(sandbox),
            access: Access::of(api, sandbox),
            allow_internet_access: settings.outbound.internet,
            network: Network::of(settings),
            lifecycle: Lifecycle { on_timeout, auto_resume: settings.auto_resume },
            pause_mode: sandbox
                .pause()
                .map(|pause| if pause.memory { "full" } else { "filesystem" }),
        }
    }
}
