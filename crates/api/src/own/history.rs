//! What a sandbox did, and its last state.

use aenv_types::history::Report;
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::Deserialize;
use utoipa::ToSchema;
use utoipa_axum::routes;

use crate::Shared;
use crate::auth::User;
use crate::e2b::lifecycle::V2_TIMEOUT;
use crate::e2b::sandbox::Started;
use crate::error::Result;
use crate::extract::{Body, Path};
use crate::guard::Audited;
use crate::router::Routes;

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(read_history)).routes(routes!(start_last_state))
}

/// A sandbox's `commands`, `console`, `refused` connections and `events`, also after its `end`.
#[utoipa::path(get, path = "/aenv/v1/sandboxes/{id}/history", params(("id" = String, Path)),
    responses((status = 200, body = Object)))]
async fn read_history(User(control): User, Path(id): Path<String>) -> Result<Json<Report>> {
    Ok(Json(control.sandbox_history(&id).await?))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct LastStateStart {
    /// In seconds.
    timeout: Option<u32>,
}

/// Start a new sandbox from the state in which this one was killed or timed out.
#[utoipa::path(post, path = "/aenv/v1/sandboxes/{id}/last-state", params(("id" = String, Path)),
    request_body = LastStateStart, responses((status = 201, body = Started)))]
async fn start_last_state(
    State(api): Shared,
    User(control): User,
    Path(id): Path<String>,
    Body(LastStateStart { timeout }): Body<LastStateStart>,
) -> Result<(StatusCode, Audited, Json<Started>)> {
    let sandbox = control.start_last_state(&id, timeout.unwrap_or(V2_TIMEOUT)).await?;
    Ok((StatusCode::CREATED, Audited(sandbox.id.to_string()), Json(Started::of(&api, &sandbox))))
}
