//! What a sandbox did, and its last state.

use aenv_types::disturbance::Reported;
use aenv_types::e2b::Started;
use aenv_types::history::{LastStateStart, Report};
use axum::http::StatusCode;
use axum::{Extension, Json};
use serde::Deserialize;
use utoipa::IntoParams;

use crate::auth::{Reader, User};
use crate::e2b::lifecycle::V2_TIMEOUT;
use crate::error::Result;
use crate::extract::{Body, Path, Query};
use crate::guard::Audited;
use crate::once::Once;
use crate::route::{Routes, SANDBOX};
use crate::state::Shared;

pub(super) fn routes() -> Routes {
    routes! { read_history: SANDBOX, read_disturbances: SANDBOX, start_last_state: SANDBOX }
}

/// A sandbox's `commands`, `console`, `refused` connections and `events`, also after its `end`.
#[utoipa::path(get, path = "/aenv/v1/sandboxes/{id}/history", responses((status = 200, body = Report)))]
async fn read_history(User(control): User, Path(id): Path<String>) -> Result<Json<Report>> {
    Ok(Json(control.history.sandbox_history(&id).await?))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
struct Felt {
    /// Only those that the command with this key may have felt.
    command: Option<String>,
}

/// What the platform did to a sandbox that its programs may have felt, also after its end.
#[utoipa::path(get, path = "/aenv/v1/sandboxes/{id}/disturbances", params(Felt), responses((status = 200, body = Vec<Reported>)))]
async fn read_disturbances(
    Reader(control): Reader,
    Path(id): Path<String>,
    Query(Felt { command }): Query<Felt>,
) -> Result<Json<Vec<Reported>>> {
    Ok(Json(control.history.disturbances(&id, command.as_deref()).await?))
}

/// Start a new sandbox from the state in which this one was killed or timed out.
#[utoipa::path(post, path = "/aenv/v1/sandboxes/{id}/last-state", request_body = LastStateStart, responses((status = 201, body = Started)))]
async fn start_last_state(
    Extension(api): Shared,
    User(control): User,
    Path(id): Path<String>,
    Once(key): Once,
    Body(LastStateStart { timeout }): Body<LastStateStart>,
) -> Result<(StatusCode, Audited, Json<Started>)> {
    let sandbox = control.history.start_last_state(&id, timeout.unwrap_or(V2_TIMEOUT), key).await?;
    Ok((
        StatusCode::CREATED,
        Audited(sandbox.id.to_string()),
        Json(Started::of(&api.info.domain, &sandbox)),
    ))
}
