//! Reading checkpoints, trees and runs. They need no node, so a gateway answers them itself.

use aenv_control::{CheckpointFilter, Order};
use aenv_types::SandboxId;
use aenv_types::checkpoint::{CheckpointInfo, Tree};
use aenv_types::e2b::Listed;
use aenv_types::runs::RunSummary;
use axum::Json;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::auth::CatalogReader;
use crate::e2b::paging;
use crate::error::Result;
use crate::extract::{Path, Query};
use crate::route::{Place, Routes};

pub(super) fn routes() -> Routes {
    routes! {
        list_checkpoints: Place::Catalog,
        describe_checkpoint: Place::Catalog,
        describe_tree: Place::Catalog,
        list_runs: Place::Catalog,
        describe_run: Place::Catalog,
    }
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Filter {
    tree: Option<SandboxId>,
    name: Option<String>,
    limit: Option<u32>,
    next_token: Option<String>,
}

/// List checkpoints, newest first.
#[utoipa::path(get, path = "/aenv/v1/checkpoints", params(Filter), responses((status = 200, body = Vec<CheckpointInfo>)))]
async fn list_checkpoints(
    CatalogReader(records): CatalogReader,
    Query(Filter { tree, name, limit, next_token }): Query<Filter>,
) -> Result<Response> {
    let page = paging::request(limit, next_token.as_deref(), Order::NewestFirst)?;
    let found = records.checkpoints(&CheckpointFilter { tree, name }, &page).await?;
    Ok(paging::reply(&found, |checkpoint| checkpoint.info.clone()))
}

/// Describe a checkpoint.
#[utoipa::path(get, path = "/aenv/v1/checkpoints/{id}", responses((status = 200, body = CheckpointInfo)))]
async fn describe_checkpoint(
    CatalogReader(records): CatalogReader,
    Path(id): Path<String>,
) -> Result<Json<CheckpointInfo>> {
    Ok(Json(records.find_checkpoint(&id).await?.info))
}

/// The `checkpoints` and `sandboxes` of the tree that has this id, or a member with it.
#[utoipa::path(get, path = "/aenv/v1/trees/{id}", responses((status = 200, body = Tree)))]
async fn describe_tree(
    CatalogReader(records): CatalogReader,
    Path(id): Path<String>,
) -> Result<Json<Tree>> {
    Ok(Json(records.tree(&id).await?))
}

/// List the runs that have a sandbox or a lease, by name.
#[utoipa::path(get, path = "/aenv/v1/runs", responses((status = 200, body = Vec<RunSummary>)))]
async fn list_runs(CatalogReader(records): CatalogReader) -> Result<Json<Vec<RunSummary>>> {
    Ok(Json(records.runs().await?))
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct Run {
    lease_seconds: Option<i64>,
    sandboxes: Vec<Listed>,
}

/// List all sandboxes whose metadata has this as its `run`.
#[utoipa::path(get, path = "/aenv/v1/runs/{run}", responses((status = 200, body = Run)))]
async fn describe_run(
    CatalogReader(records): CatalogReader,
    Path(run): Path<String>,
) -> Result<Json<Run>> {
    let (sandboxes, lease_seconds) = records.run(&run).await?;
    Ok(Json(Run { lease_seconds, sandboxes: sandboxes.iter().map(Listed::of).collect() }))
}
