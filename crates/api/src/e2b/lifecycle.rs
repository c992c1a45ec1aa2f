//! What happens to a sandbox after its start.

use std::sync::Arc;

use aenv_control::{Control, Keep, Kind, Resume};
use aenv_types::Blame;
use aenv_types::access::Need;
use aenv_types::e2b::{Connect, Detail, Fork, Started, Timeout};
use aenv_types::sandbox::Sandbox;
use axum::http::StatusCode;
use axum::{Extension, Json};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::auth::{Reader, User};
use crate::error::{ApiError, Result};
use crate::extract::{Body, Path};
use crate::guard::Audited;
use crate::once::Once;
use crate::route::{IfDown, Place, Routes, SANDBOX};
use crate::state::{Api, Shared};

pub(super) const V1_TIMEOUT: u32 = 15;
pub(crate) const V2_TIMEOUT: u32 = 300;

pub(super) fn routes() -> Routes {
    routes! {
        get_sandbox: Place::Sandbox(IfDown::Describe),
        kill: Place::Sandbox(IfDown::End),
        connect_v1: Place::Resume,
        connect: Place::Resume,
        pause: SANDBOX,
        fork: SANDBOX,
        set_timeout: SANDBOX,
        set_retention: SANDBOX,
    }
}

pub(super) fn keep(memory: Option<bool>) -> Keep {
    if memory == Some(false) { Keep::Disk } else { Keep::Everything }
}

/// Describe a sandbox. A read-only key gets neither its tokens nor the values of injected headers.
#[utoipa::path(get, path = "/sandboxes/{id}", responses((status = 200, body = Detail)))]
async fn get_sandbox(
    Extension(api): Shared,
    Reader(control): Reader,
    Path(id): Path<String>,
) -> Result<Json<Detail>> {
    let sandbox = control.sandboxes.sandbox(&id).await?;
    let detail = Detail::of(&api.info.domain, &sandbox);
    Ok(Json(if control.records.caller().may(Need::Use) {
        detail
    } else {
        detail.without_secrets()
    }))
}

/// Delete a sandbox, running or paused.
#[utoipa::path(delete, path = "/sandboxes/{id}", responses((status = 204)))]
async fn kill(User(control): User, Path(id): Path<String>) -> Result<StatusCode> {
    control.sandboxes.kill(&id).await?;
    Ok(StatusCode::NO_CONTENT)
}

type Connected = Result<(StatusCode, Json<Started>)>;

/// Resume a sandbox if it is paused. The timeout is 15 s unless it is given.
#[utoipa::path(post, path = "/sandboxes/{id}/connect", request_body = Connect,
    responses((status = 200, description = "It was running", body = Started), (status = 201, description = "It was resumed", body = Started)))]
async fn connect_v1(
    Extension(api): Shared,
    User(control): User,
    Path(id): Path<String>,
    Body(request): Body<Connect>,
) -> Connected {
    resume(&api, &control, &id, request, V1_TIMEOUT).await
}

/// Resume a sandbox if it is paused. The timeout is 300 s unless it is given.
#[utoipa::path(post, path = "/v2/sandboxes/{id}/connect", request_body = Connect,
    responses((status = 200, description = "It was running", body = Started), (status = 201, description = "It was resumed", body = Started)))]
async fn connect(
    Extension(api): Shared,
    User(control): User,
    Path(id): Path<String>,
    Body(request): Body<Connect>,
) -> Connected {
    resume(&api, &control, &id, request, V2_TIMEOUT).await
}

async fn resume(
    api: &Api,
    control: &Control,
    id: &str,
    request: Connect,
    usual_timeout: u32,
) -> Connected {
    let resume = Resume {
        timeout_seconds: request.timeout.unwrap_or(usual_timeout),
        reboot: request.memory == Some(false),
        cpus: request.cpu_count,
        memory_mib: request.memory_mb,
    };
    let connected = control.sandboxes.connect(id, resume).await?;
    let status = if connected.resumed { StatusCode::CREATED } else { StatusCode::OK };
    Ok((status, Json(Started::of(&api.info.domain, &connected.sandbox))))
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Pause {
    /// False keeps only the disk, so that it boots when it resumes.
    memory: Option<bool>,
    /// True leaves it running if its agent does not answer.
    require_healthy_guest: Option<bool>,
}

/// Pause a sandbox. One that is paused already gives 409.
#[utoipa::path(post, path = "/sandboxes/{id}/pause", request_body = Pause, responses((status = 204)))]
async fn pause(
    User(control): User,
    Path(id): Path<String>,
    Body(request): Body<Pause>,
) -> Result<StatusCode> {
    let healthy = request.require_healthy_guest.unwrap_or(false);
    match control.sandboxes.pause(&id, keep(request.memory), healthy).await {
        Ok(()) => Ok(StatusCode::NO_CONTENT),
        // The SDKs take any 409 here to mean that it is paused.
        Err(refusal) if refusal.kind == Kind::Unresponsive => {
            Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, refusal.message).blame(Blame::Agent))
        }
        Err(refusal) => Err(refusal.into()),
    }
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Forked {
    Sandbox(Started),
    Error(ApiError),
}

pub(crate) type Forks = (StatusCode, Audited, Json<Vec<Forked>>);

pub(crate) fn forks(api: &Api, children: Vec<aenv_control::Result<Arc<Sandbox>>>) -> Forks {
    let ids = Vec::from_iter(children.iter().flatten().map(|child| child.id.as_str())).join(" ");
    let children = children.into_iter().map(|child| match child {
        Ok(sandbox) => Forked::Sandbox(Started::of(&api.info.domain, &sandbox)),
        Err(refusal) => Forked::Error(refusal.into()),
    });
    (StatusCode::CREATED, Audited(ids), Json(children.collect()))
}

/// Start copies of a sandbox, memory included, from one capture.
#[utoipa::path(post, path = "/sandboxes/{id}/fork", request_body = Fork, responses((status = 201, body = Vec<Forked>)))]
async fn fork(
    Extension(api): Shared,
    User(control): User,
    Path(id): Path<String>,
    Once(key): Once,
    Body(request): Body<Fork>,
) -> Result<Forks> {
    let children = control.captures.fork(
        &id,
        request.count.unwrap_or(1),
        request.timeout.unwrap_or(V2_TIMEOUT),
        key,
    );
    Ok(forks(&api, children.await?))
}

/// Set when a running sandbox times out, sooner or later than before.
#[utoipa::path(post, path = "/sandboxes/{id}/timeout", request_body = Timeout, responses((status = 204)))]
async fn set_timeout(
    User(control): User,
    Path(id): Path<String>,
    Body(request): Body<Timeout>,
) -> Result<StatusCode> {
    control.sandboxes.set_timeout(&id, request.timeout).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Retention {
    /// Null keeps it for good. It must be given, as leaving it out is more likely a slip.
    #[serde(deserialize_with = "Option::deserialize")]
    #[schema(required)]
    paused_retention_seconds: Option<u32>,
}

/// Set how long a sandbox may stay paused before it is deleted.
#[utoipa::path(put, path = "/sandboxes/{id}/paused-retention", request_body = Retention, responses((status = 204)))]
async fn set_retention(
    User(control): User,
    Path(id): Path<String>,
    Body(request): Body<Retention>,
) -> Result<StatusCode> {
    control.sandboxes.set_retention(&id, request.paused_retention_seconds).await?;
    Ok(StatusCode::NO_CONTENT)
}
