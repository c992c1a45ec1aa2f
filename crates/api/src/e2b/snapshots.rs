//! Snapshots. They start and are deleted as templates.

use aenv_control::{Build, Order, full_name};
use aenv_types::Time;
use axum::Json;
use axum::http::StatusCode;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{lifecycle, paging};
use crate::auth::{Reader, User};
use crate::error::Result;
use crate::extract::{Body, Path, Query};
use crate::guard::Audited;
use crate::route::{Place, Routes, SANDBOX};

pub(super) fn routes() -> Routes {
    routes! { create_snapshot: SANDBOX, list_snapshots: Place::AnyNode }
}

/// The fields after `names` are aenv's own.
#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct Snapshot {
    #[serde(rename = "snapshotID")]
    snapshot_id: String,
    names: Vec<String>,
    #[serde(rename = "sandboxID")]
    sandbox_id: String,
    #[schema(value_type = String, format = DateTime)]
    created_at: Time,
    /// False if it has only a disk.
    memory: bool,
    /// How safe it is: `written`, `synced`, `stored` or `torn`.
    level: &'static str,
}

impl Snapshot {
    fn of(build: &Build) -> Self {
        Self {
            snapshot_id: full_name(build),
            names: build.name.iter().map(|_| full_name(build)).collect(),
            sandbox_id: build.source.clone(),
            created_at: build.created_at,
            level: build.snapshot.level.name(),
            memory: build.snapshot.manifest.memory.is_some(),
        }
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewSnapshot {
    /// With `:tag` or without. A name that exists moves to the new snapshot.
    name: Option<String>,
    /// False keeps only the disk.
    memory: Option<bool>,
}

/// Capture a sandbox, which goes on.
#[utoipa::path(post, path = "/sandboxes/{id}/snapshots", params(("id" = String, Path)), request_body = NewSnapshot,
    responses((status = 201, body = Snapshot)))]
async fn create_snapshot(
    User(control): User,
    Path(id): Path<String>,
    Body(new): Body<NewSnapshot>,
) -> Result<(StatusCode, Audited, Json<Snapshot>)> {
    let build =
        control.captures.snapshot(&id, new.name.as_deref(), lifecycle::keep(new.memory)).await?;
    Ok((StatusCode::CREATED, Audited(full_name(&build)), Json(Snapshot::of(&build))))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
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
    Ok(paging::reply(&snapshots.await?, Snapshot::of))
}
