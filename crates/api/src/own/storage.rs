//! The store's routes.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use aenv_control::storage::Subject;
use aenv_control::{Control, full_name};
use aenv_types::SandboxId;
use aenv_types::storage::{
    Collected, Holding, Imported, Level, LevelsRequest, NewExpiry, PrefetchRequest, Safety, Usage,
    Verified, VerifyRequest,
};
use axum::Json;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::TryStreamExt;
use serde::Deserialize;
use tokio_util::io::{ReaderStream, StreamReader};
use utoipa::IntoParams;

use crate::auth::{Admin, Reader, User, Watcher};
use crate::error::{ApiError, Result};
use crate::extract::{Body, Path, Query};
use crate::guard::Audited;
use crate::route::{Audit, Place, Routes, SANDBOX};

const USUAL_WAIT_SECONDS: u32 = 60;
const CHUNK_BYTES: usize = 256 << 10;

pub(super) fn routes() -> Routes {
    routes! {
        sandbox_level: SANDBOX,
        template_level: Place::AnyNode,
        sandbox_levels: Place::AnyNode.audit(Audit::Never),
        check_level: Place::AnyNode,
        store_usage: Place::AnyNode,
        holdings: Place::AnyNode,
        collect: Place::AnyNode,
        verify: Place::AnyNode,
        prefetch: Place::AnyNode,
        set_expiry: Place::AnyNode,
        export_snapshot: Place::AnyNode.audit(Audit::Always),
        import_snapshot: Place::AnyNode,
    }
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
struct Wait {
    /// `written`, `synced` or `stored`.
    wait: Option<Level>,
    /// In seconds: 60 unless given, and at most 600. The status is then 202.
    timeout: Option<u32>,
}

async fn level(
    control: &Control,
    subject: Subject<'_>,
    Wait { wait, timeout }: Wait,
) -> Result<Response> {
    if wait.is_none() && timeout.is_some() {
        return Err(ApiError::invalid("`timeout` needs `wait`"));
    }
    let limit = Duration::from_secs(timeout.unwrap_or(USUAL_WAIT_SECONDS).into());
    let safety = control.storage.safety(subject, wait.map(|wanted| (wanted, limit))).await?;
    let is_short = wait.is_some_and(|wanted| safety.level < wanted);
    Ok((if is_short { StatusCode::ACCEPTED } else { StatusCode::OK }, Json(safety)).into_response())
}

/// How safe a sandbox's latest capture is.
#[utoipa::path(get, path = "/aenv/v1/sandboxes/{id}/level", params(Wait),
    responses((status = 200, body = Safety), (status = 202, body = Safety)))]
async fn sandbox_level(
    Reader(control): Reader,
    Path(id): Path<String>,
    Query(wait): Query<Wait>,
) -> Result<Response> {
    level(&control, Subject::Sandbox(&id), wait).await
}

/// How safe a template or a snapshot is.
#[utoipa::path(get, path = "/aenv/v1/templates/{name}/level", params(Wait),
    responses((status = 200, body = Safety), (status = 202, body = Safety)))]
async fn template_level(
    Reader(control): Reader,
    Path(name): Path<String>,
    Query(wait): Query<Wait>,
) -> Result<Response> {
    level(&control, Subject::Template(&name), wait).await
}

/// The levels of the `sandboxes` in the body, by their ids.
#[utoipa::path(post, path = "/aenv/v1/levels", request_body = LevelsRequest, responses((status = 200, body = BTreeMap<SandboxId, Level>)))]
async fn sandbox_levels(
    Reader(control): Reader,
    Body(asked): Body<LevelsRequest>,
) -> Result<Json<BTreeMap<SandboxId, Level>>> {
    Ok(Json(control.storage.sandbox_levels(&asked.sandboxes).await?))
}

/// Whether this server can reach a level.
#[utoipa::path(get, path = "/aenv/v1/levels/{level}", params(("level" = String, Path)), responses((status = 204)))]
async fn check_level(Reader(control): Reader, Path(level): Path<Level>) -> Result<StatusCode> {
    control.storage.check_level(level)?;
    Ok(StatusCode::NO_CONTENT)
}

/// What is here, what is in the shared store, and how the cache is doing.
#[utoipa::path(get, path = "/aenv/v1/store", responses((status = 200, body = Usage)))]
async fn store_usage(Watcher(control): Watcher) -> Result<Json<Usage>> {
    Ok(Json(control.storage.usage().await?))
}

/// What each of the team's templates, runs and trees stores, and what deleting it would free.
#[utoipa::path(get, path = "/aenv/v1/store/holdings", responses((status = 200, body = Vec<Holding>)))]
async fn holdings(Reader(control): Reader) -> Result<Json<Vec<Holding>>> {
    Ok(Json(control.storage.holdings().await?))
}

#[derive(Deserialize, IntoParams)]
struct Collect {
    /// Also delete the blobs that only a newer catalog than this one may need.
    #[serde(default)]
    unknown: bool,
}

/// Expire unused templates, and delete every blob that nothing needs.
#[utoipa::path(post, path = "/aenv/v1/store/collect", params(Collect), responses((status = 200, body = Collected)))]
async fn collect(Admin(control): Admin, Query(query): Query<Collect>) -> Result<Json<Collected>> {
    Ok(Json(control.storage.collect(query.unknown).await?))
}

/// Read every blob, or those of the `templates` in the body, and list the bad ones.
#[utoipa::path(post, path = "/aenv/v1/store/verify", request_body = VerifyRequest, responses((status = 200, body = Verified)))]
async fn verify(Admin(control): Admin, Body(asked): Body<VerifyRequest>) -> Result<Json<Verified>> {
    Ok(Json(control.storage.verify(&asked.templates).await?))
}

/// Fill the cache with what a start of the template reads, or with `whole: true` all of it.
#[utoipa::path(post, path = "/aenv/v1/templates/{name}/prefetch", request_body = PrefetchRequest, responses((status = 204)))]
async fn prefetch(
    User(control): User,
    Path(name): Path<String>,
    Body(asked): Body<PrefetchRequest>,
) -> Result<StatusCode> {
    control.storage.prefetch(&name, asked.whole).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Set when a template that nobody starts is deleted.
#[utoipa::path(put, path = "/aenv/v1/templates/{name}/expiry", request_body = NewExpiry, responses((status = 204)))]
async fn set_expiry(
    User(control): User,
    Path(name): Path<String>,
    Body(new): Body<NewExpiry>,
) -> Result<StatusCode> {
    control.templates.set_expiry(&name, new.expiry).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// A snapshot or a template as one file.
#[utoipa::path(get, path = "/aenv/v1/templates/{name}/export", responses((status = 200, content_type = "application/octet-stream")))]
async fn export_snapshot(User(control): User, Path(name): Path<String>) -> Result<Response> {
    let archive = control.storage.export(&name).await?;
    let body =
        axum::body::Body::from_stream(ReaderStream::with_capacity(archive.content, CHUNK_BYTES));
    let kind = [(header::CONTENT_TYPE, "application/octet-stream")];
    Ok((kind, [(header::CONTENT_LENGTH, archive.length)], body).into_response())
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
struct Import {
    /// With `:tag` or without. A name that exists moves to the new snapshot.
    name: Option<String>,
}

/// Make a snapshot of an exported file.
#[utoipa::path(post, path = "/aenv/v1/imports", params(Import),
    request_body(content_type = "application/octet-stream"), responses((status = 201, body = Imported)))]
async fn import_snapshot(
    User(control): User,
    Query(import): Query<Import>,
    body: axum::body::Body,
) -> Result<(StatusCode, Audited, Json<Imported>)> {
    let mut file = StreamReader::new(body.into_data_stream().map_err(io::Error::other));
    let imported = control.storage.import(import.name.as_deref(), &mut file).await;
    // A client that is still sending would see a broken connection in place of the refusal.
    let _ = tokio::io::copy(&mut file, &mut tokio::io::sink()).await;
    let name = full_name(&imported?);
    Ok((StatusCode::CREATED, Audited(name.clone()), Json(Imported { snapshot_id: name })))
}
