//! Building from a Dockerfile.

use aenv_control::Order;
use aenv_types::build::{BuildRequest, Listed, Progress, Started};
use axum::Json;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::response::Response;
use serde::Deserialize;
use utoipa::IntoParams;

use crate::auth::{Reader, User};
use crate::e2b::{paging, uploads};
use crate::error::{ApiError, Result};
use crate::extract::{Body, Path, Query};
use crate::guard::Audited;
use crate::route::{Place, Routes};

const MOST_LINES: u32 = 1000;

pub(super) fn routes() -> Routes {
    routes! {
        find_context: Place::AnyNode,
        send_context: Place::AnyNode,
        build: Place::AnyNode,
        list_team_builds: Place::AnyNode,
        follow_build: Place::AnyNode,
        cancel_build: Place::AnyNode,
    }
}

/// Whether the server has a build context. Asking keeps it for another hour.
#[utoipa::path(get, path = "/aenv/v1/contexts/{digest}", responses((status = 204)))]
async fn find_context(Reader(control): Reader, Path(digest): Path<String>) -> Result<StatusCode> {
    let missing = || ApiError::new(StatusCode::NOT_FOUND, "the server does not have that context");
    control
        .contexts
        .has_upload(&digest)
        .await?
        .then_some(StatusCode::NO_CONTENT)
        .ok_or_else(missing)
}

/// Send a build context as a tar, compressed or not, under a digest of its files.
#[utoipa::path(put, path = "/aenv/v1/contexts/{digest}", request_body(content = String, content_type = "application/x-tar"), responses((status = 204)))]
async fn send_context(
    User(control): User,
    Path(digest): Path<String>,
    request: Request,
) -> Result<StatusCode> {
    uploads::receive(&control, &digest, request).await.map(|()| StatusCode::NO_CONTENT)
}

/// Start a build from a Dockerfile.
#[utoipa::path(post, path = "/aenv/v1/builds", request_body = BuildRequest, responses((status = 202, body = Started)))]
async fn build(
    User(control): User,
    Body(request): Body<BuildRequest>,
) -> Result<(StatusCode, Audited, Json<Started>)> {
    Ok((
        StatusCode::ACCEPTED,
        Audited(request.name.clone()),
        Json(control.builds.build(request).await?),
    ))
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Filter {
    /// Only the latest build of each template that has none that succeeded.
    #[serde(default)]
    unbuilt: bool,
    limit: Option<u32>,
    next_token: Option<String>,
}

/// List the team's builds of the last week, newest first.
#[utoipa::path(get, path = "/aenv/v1/builds", params(Filter), responses((status = 200, body = Vec<Listed>)))]
async fn list_team_builds(
    Reader(control): Reader,
    Query(filter): Query<Filter>,
) -> Result<Response> {
    let page = paging::request(filter.limit, filter.next_token.as_deref(), Order::NewestFirst)?;
    Ok(paging::reply(&control.attempts.list(filter.unbuilt, &page).await?, Clone::clone))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
struct Following {
    /// How many lines of the log the caller has.
    from: Option<u32>,
}

/// Wait up to 50 s for a build's news: its `state` and more `lines` of its log.
#[utoipa::path(get, path = "/aenv/v1/builds/{id}", params(Following), responses((status = 200, body = Progress)))]
async fn follow_build(
    Reader(control): Reader,
    Path(id): Path<String>,
    Query(following): Query<Following>,
) -> Result<Json<Progress>> {
    Ok(Json(
        control
            .attempts
            .build_progress(&id, (following.from.unwrap_or(0), MOST_LINES), true)
            .await?
            .1,
    ))
}

/// Cancel a build of either kind, unless it has ended.
#[utoipa::path(delete, path = "/aenv/v1/builds/{id}", responses((status = 204)))]
async fn cancel_build(User(control): User, Path(id): Path<String>) -> Result<StatusCode> {
    control.attempts.cancel_build(&id).await?;
    Ok(StatusCode::NO_CONTENT)
}
