//! Acting on all sandboxes of a run.

use aenv_types::runs::{RunLease, Swept};
use axum::Json;
use axum::http::StatusCode;
use serde::Deserialize;
use utoipa::IntoParams;

use crate::auth::User;
use crate::error::Result;
use crate::extract::{Body, Path, Query};
use crate::route::{Place, Routes};

pub(super) fn routes() -> Routes {
    routes! {
        delete_run: Place::AnyNode,
        pause_run: Place::AnyNode,
        lease_run: Place::AnyNode,
        release_run: Place::AnyNode,
    }
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
struct Deleting {
    /// Also delete the checkpoints that were taken of its sandboxes, named ones too.
    #[serde(default)]
    checkpoints: bool,
}

/// Delete a run's sandboxes and its lease.
#[utoipa::path(delete, path = "/aenv/v1/runs/{run}", params(Deleting), responses((status = 200, body = Swept)))]
async fn delete_run(
    User(control): User,
    Path(run): Path<String>,
    Query(also): Query<Deleting>,
) -> Result<Json<Swept>> {
    Ok(Json(control.runs.delete_run(&run, also.checkpoints).await?))
}

/// Pause a run's sandboxes.
#[utoipa::path(post, path = "/aenv/v1/runs/{run}/pause", responses((status = 200, body = Swept)))]
async fn pause_run(User(control): User, Path(run): Path<String>) -> Result<Json<Swept>> {
    Ok(Json(control.runs.pause_run(&run).await?))
}

/// Have a run deleted, paused sandboxes too, unless this is called again within `seconds`.
#[utoipa::path(put, path = "/aenv/v1/runs/{run}/lease", request_body = RunLease, responses((status = 204)))]
async fn lease_run(
    User(control): User,
    Path(run): Path<String>,
    Body(lease): Body<RunLease>,
) -> Result<StatusCode> {
    control.runs.lease_run(&run, Some(lease.seconds)).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Let a run go on without a lease.
#[utoipa::path(delete, path = "/aenv/v1/runs/{run}/lease", responses((status = 204)))]
async fn release_run(User(control): User, Path(run): Path<String>) -> Result<StatusCode> {
    control.runs.lease_run(&run, None).await?;
    Ok(StatusCode::NO_CONTENT)
}
