//! Taking checkpoints, and what is done with them.

use aenv_types::checkpoint::{
    CheckpointFork, CheckpointInfo, Diff, NewCheckpoint, Pruned, Rollback,
};
use aenv_types::e2b::Started;
use axum::http::StatusCode;
use axum::{Extension, Json};
use serde::Deserialize;
use utoipa::IntoParams;

use crate::auth::User;
use crate::e2b::lifecycle::{Forked, Forks, V2_TIMEOUT, forks};
use crate::error::Result;
use crate::extract::{Body, Path, Query};
use crate::guard::Audited;
use crate::once::Once;
use crate::route::{Place, Routes, SANDBOX};
use crate::state::Shared;

pub(super) fn routes() -> Routes {
    routes! {
        take_checkpoint: SANDBOX,
        roll_back: SANDBOX,
        fork_checkpoint: Place::Checkpoint,
        delete_subtree: Place::AnyNode,
        diff_checkpoints: Place::Checkpoint,
    }
}

/// Keep a sandbox's state, memory included, in its tree.
#[utoipa::path(post, path = "/aenv/v1/sandboxes/{id}/checkpoints", request_body = NewCheckpoint, responses((status = 201, body = CheckpointInfo)))]
async fn take_checkpoint(
    User(control): User,
    Path(id): Path<String>,
    Once(key): Once,
    Body(new): Body<NewCheckpoint>,
) -> Result<(StatusCode, Audited, Json<CheckpointInfo>)> {
    let checkpoint = control.checkpoints.checkpoint(&id, new, key).await?;
    Ok((StatusCode::CREATED, Audited(checkpoint.id.to_string()), Json(checkpoint)))
}

/// Return a sandbox to a checkpoint of its tree. It keeps its id, tokens, settings and deadline.
#[utoipa::path(post, path = "/aenv/v1/sandboxes/{id}/rollback", request_body = Rollback, responses((status = 200, body = Started)))]
async fn roll_back(
    Extension(api): Shared,
    User(control): User,
    Path(id): Path<String>,
    Body(to): Body<Rollback>,
) -> Result<Json<Started>> {
    Ok(Json(Started::of(
        &api.info.domain,
        &*control.checkpoints.roll_back(&id, &to.checkpoint).await?,
    )))
}

/// Start sandboxes from a checkpoint. Each starts or fails by itself.
#[utoipa::path(post, path = "/aenv/v1/checkpoints/{id}/fork", request_body = CheckpointFork, responses((status = 201, body = Vec<Forked>)))]
async fn fork_checkpoint(
    Extension(api): Shared,
    User(control): User,
    Path(id): Path<String>,
    Once(key): Once,
    Body(CheckpointFork { count, timeout, metadata }): Body<CheckpointFork>,
) -> Result<Forks> {
    let (count, timeout) = (count.unwrap_or(1), timeout.unwrap_or(V2_TIMEOUT));
    Ok(forks(
        &api,
        control
            .checkpoints
            .fork_checkpoint(&id, count, timeout, metadata.unwrap_or_default(), key)
            .await?,
    ))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
struct Pruning {
    /// Also delete the sandboxes whose last checkpoint is among them.
    sandboxes: Option<bool>,
}

/// Delete a checkpoint and all that descend from it, named ones too.
#[utoipa::path(delete, path = "/aenv/v1/checkpoints/{id}", params(Pruning), responses((status = 200, body = Pruned)))]
async fn delete_subtree(
    User(control): User,
    Path(id): Path<String>,
    Query(pruning): Query<Pruning>,
) -> Result<Json<Pruned>> {
    Ok(Json(control.checkpoints.delete_subtree(&id, pruning.sandboxes.unwrap_or(false)).await?))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
struct Below {
    /// Only this file, or what is in this directory.
    path: Option<String>,
}

/// List the files of the root disk that changed from one checkpoint to another.
#[utoipa::path(get, path = "/aenv/v1/checkpoints/{id}/diff/{other}",
    params(("id" = String, Path), ("other" = String, Path), Below), responses((status = 200, body = Diff)))]
async fn diff_checkpoints(
    User(control): User,
    Path((id, other)): Path<(String, String)>,
    Query(below): Query<Below>,
) -> Result<Json<Diff>> {
    Ok(Json(control.checkpoints.diff(&id, &other, below.path.as_deref().unwrap_or("/")).await?))
}
