//! Snapshots. They start and are deleted as templates.

use aenv_control::{Build, Order, full_name};
use aenv_types::e2b::{NewSnapshot, Snapshot};
use axum::Json;
use axum::http::StatusCode;
use axum::response::Response;
use serde::Deserialize;
use utoipa::IntoParams;

use super::{lifecycle, paging};
use crate::auth::{Reader, User};
use crate::error::Result;
use crate::extract::{Body, Path, Query};
use crate::guard::Audited;
use crate::route::{Place, Routes, SANDBOX};

pub(super) fn routes() -> Routes {
    routes! { create_snapshot: SANDBOX, list_snapshots: Place::AnyNode }
}

/// Capture a sandbox, which goes on.
#[utoipa::path(post, path = "/sandboxes/{id}/snapshots", request_body = NewSnapshot, responses((status = 201, body = Snapshot)))]
async fn create_snapshot(
    User(control): User,
    Path(id): Path<String>,
    Body(new): Body<NewSnapshot>,
) -> Result<(StatusCode, Audited, Json<Snapshot>)> {
    let build =
        control.captures.snapshot(&id, new.name.as_deref(), lifecycle::keep(new.memory)).await?;
    Ok((StatusCode::CREATED, Audited(full_name(&build)), Json(describe(&build))))
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Filter {
    #[serde(rename = "sandboxID")]
    sandbox_id: Option<String>,
    name: Option<String>,
    limit: Option<u32>,
    next_token: Option<String>,
}

/// List snapshots, newest first.
#[utoipa::path(get, path = "/snapshots", params(Filter), responses((status = 200, body = Vec<Snapshot>)))]
async fn list_snapshots(Reader(control): Reader, Query(filter): Query<Filter>) -> Result<Response> {
    let page = paging::request(filter.limit, filter.next_token.as_deref(), Order::NewestFirst)?;
    let snapshots =
        control.templates.snapshots(filter.sandbox_id.as_deref(), filter.name.as_deref(), &page);
    Ok(paging::reply(&snapshots.await?, describe))
}

fn describe(build: &Build) -> Snapshot {
    Snapshot {
        snapshot_id: full_name(build),
        names: build.name.iter().map(|_| full_name(build)).collect(),
        sandbox_id: build.source.clone(),
        created_at: build.created_at,
        level: build.snapshot.level,
        memory: build.snapshot.manifest.memory.is_some(),
    }
}
