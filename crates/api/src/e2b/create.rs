//! Starting a sandbox from a template or an image.

use std::collections::BTreeMap;

use aenv_control::{Control, Create, DriveRequest, DriveSource, StartFrom};
use aenv_types::sandbox::{OnFault, OnTimeout, Settings};
use axum::http::StatusCode;
use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::lifecycle::{V1_TIMEOUT, V2_TIMEOUT};
use super::network::Network;
use super::sandbox::Started;
use super::volumes::VolumeMount;
use crate::auth::User;
use crate::error::{ApiError, Result};
use crate::extract::Body;
use crate::guard::Audited;
use crate::once::Once;
use crate::route::{Place, Routes};
use crate::state::{Api, Shared};

pub(super) fn routes() -> Routes {
    routes! { create_v1: Place::Create, create: Place::Create }
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct NewSandbox {
    /// An id, a name, a snapshot, or an image that begins with its registry's host. The default is
    /// `base`.
    #[serde(rename = "templateID")]
    template_id: Option<String>,
    /// An image to start from, in place of a template. The metadata key `aenv.image` does the same.
    image: Option<String>,
    /// In seconds.
    timeout: Option<u32>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    /// At least the template's.
    #[serde(rename = "diskSizeMB")]
    disk_size_mb: Option<u32>,
    drives: Option<Vec<Drive>>,
    /// After this long with no request and no work it holds no memory, until its next request.
    /// Zero is never. The default is the server's.
    idle_pause_seconds: Option<u32>,
    /// If its VMM, the disk daemon or its host dies: `end`, the default, or `restore`, which
    /// returns it to its last capture, or to what it started from.
    #[schema(value_type = Option<String>, pattern = "^(end|restore)$")]
    on_fault: Option<OnFault>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<AutoResume>,
    paused_retention_seconds: Option<u32>,
    /// False lets anybody who knows the sandbox's id call its agent.
    secure: Option<bool>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    network: Option<Network>,
    volume_mounts: Option<Vec<VolumeMount>>,
    /// Refused.
    mcp: Option<Value>,
    /// Refused.
    iam: Option<Value>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct AutoResume {
    enabled: bool,
}

/// The disk of either another template or a checkpoint, mounted in the sandbox.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Drive {
    template: Option<String>,
    checkpoint: Option<String>,
    path: String,
    /// Writes are the sandbox's own, and are captured with it.
    #[serde(default)]
    writable: bool,
}

type Reply = Result<(StatusCode, Audited, Json<Started>)>;

/// Start a sandbox. The timeout is 15 s unless it is given.
#[utoipa::path(post, path = "/sandboxes", request_body = NewSandbox,
    params(("Idempotency-Key" = Option<String>, Header)), responses((status = 201, body = Started)))]
async fn create_v1(
    Extension(api): Shared,
    User(control): User,
    Once(key): Once,
    Body(new): Body<NewSandbox>,
) -> Reply {
    start(&api, &control, key, new, V1_TIMEOUT).await
}

/// Start a sandbox. The timeout is 300 s unless it is given.
#[utoipa::path(post, path = "/v2/sandboxes", request_body = NewSandbox,
    params(("Idempotency-Key" = Option<String>, Header)), responses((status = 201, body = Started)))]
async fn create(
    Extension(api): Shared,
    User(control): User,
    Once(key): Once,
    Body(new): Body<NewSandbox>,
) -> Reply {
    start(&api, &control, key, new, V2_TIMEOUT).await
}

async fn start(
    api: &Api,
    control: &Control,
    idempotency_key: Option<String>,
    new: NewSandbox,
    usual_timeout: u32,
) -> Reply {
    if new.mcp.is_some() {
        // The SDKs' own words for a gateway that does not come up, which programs look for.
        let message = "Failed to start MCP gateway: `mcp` is not supported by aenv";
        return Err(ApiError::invalid(message).hint("start the MCP server as a command"));
    }
    if new.iam.is_some() {
        return Err(ApiError::unsupported("iam", "a network rule can inject a secret as a header"));
    }
    let (ingress, outbound) = new.network.unwrap_or_default().split(new.allow_internet_access)?;
    let auto_resume = new.auto_resume.is_some_and(|resume| resume.enabled);
    let on_timeout = match (new.auto_pause.unwrap_or(false), new.auto_pause_memory.unwrap_or(true))
    {
        (false, true) => OnTimeout::Kill,
        (false, false) => {
            return Err(ApiError::invalid("`autoPauseMemory: false` needs `autoPause`"));
        }
        (true, true) => OnTimeout::Pause,
        (true, false) => OnTimeout::PauseDisk,
    };
    let settings = Settings {
        metadata: new.metadata.unwrap_or_default(),
        env: new.env_vars.unwrap_or_default(),
        timeout_seconds: new.timeout.unwrap_or(usual_timeout),
        on_timeout,
        on_fault: new.on_fault.unwrap_or_default(),
        auto_resume,
        retention_seconds: new.paused_retention_seconds,
        idle_seconds: new.idle_pause_seconds,
        agent_token: new.secure.unwrap_or(true).then(String::new),
        ingress,
        ..Settings::default()
    };
    let drive = |Drive { template, checkpoint, path, writable }| {
        let source = match (template, checkpoint) {
            (Some(template), None) => DriveSource::Template(template),
            (None, Some(checkpoint)) => DriveSource::Checkpoint(checkpoint),
            _ => return Err(ApiError::invalid("a drive has either `template` or `checkpoint`")),
        };
        Ok(DriveRequest { source, path, writable })
    };
    let (template_id, image) = (new.template_id.as_deref(), new.image.as_deref());
    let create = Create {
        from: StartFrom::of_request(template_id, image, &settings.metadata)?,
        cpus: new.cpu_count,
        memory_mib: new.memory_mb,
        disk_mib: new.disk_size_mb,
        drives: new.drives.into_iter().flatten().map(drive).collect::<Result<_>>()?,
        settings,
        outbound,
        mounts: new.volume_mounts.into_iter().flatten().map(Into::into).collect(),
        idempotency_key,
    };
    let sandbox = control.starts.create(create).await?;
    Ok((StatusCode::CREATED, Audited(sandbox.id.to_string()), Json(Started::of(api, &sandbox))))
}
