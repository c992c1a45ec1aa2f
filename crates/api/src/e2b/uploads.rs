//! The files of a `COPY` step.

use std::io;

use aenv_control::Control;
use aenv_types::build::MOST_CONTEXT_BYTES;
use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::{Extension, Json};
use futures_util::TryStreamExt;
use serde::Serialize;
use tokio_util::io::{StreamReader, SyncIoBridge};
use utoipa::ToSchema;

use crate::auth::User;
use crate::error::{ApiError, Result};
use crate::extract::{Path, declared_length};
use crate::route::{Audit, Place, Proof, Routes};
use crate::signed_uploads;
use crate::signed_uploads::Signed;
use crate::state::{Api, Shared};

pub(super) fn routes() -> Routes {
    routes! {
        find_files: Place::AnyNode.audit(Audit::Always),
        upload_files: Place::AnyNode.key(Proof::SignedUrl),
    }
}

/// The server as this client reaches it.
fn origin(api: &Api, request: &Request) -> Result<String> {
    let text = |name| request.headers().get(name).and_then(|value| value.to_str().ok());
    let host = request.uri().authority().map(|host| host.as_str()).or(text(header::HOST.as_str()));
    let host = host.ok_or_else(|| ApiError::invalid("the request has no Host header"))?;
    // A server with TLS speaks plain HTTP only to loopback, which is not called by the domain.
    let under_domain =
        |domain: &str| host.split(':').next().is_some_and(|name| name.ends_with(domain));
    let has_tls = api.info.tls && api.info.domain.split(':').next().is_some_and(under_domain);
    let secure =
        request.uri().scheme_str().or(text("x-forwarded-proto")).map_or(has_tls, |s| s == "https");
    Ok(format!("{}://{host}", if secure { "https" } else { "http" }))
}

#[derive(Serialize, ToSchema)]
struct UploadLink {
    present: bool,
    /// PUT a tar here, gzipped or not.
    url: String,
}

/// Whether the server has a step's files, and where to send them.
#[utoipa::path(get, path = "/templates/{id}/files/{hash}", params(("id" = String, Path), ("hash" = String, Path)),
    responses((status = 201, body = UploadLink)))]
async fn find_files(
    Extension(api): Shared,
    User(control): User,
    Path((_template, hash)): Path<(String, String)>,
    request: Request,
) -> Result<(StatusCode, Json<UploadLink>)> {
    let present = control.contexts.has_upload(&hash).await?;
    let url = origin(&api, &request)? + &signed_uploads::path(control.records.caller(), &hash);
    Ok((StatusCode::CREATED, Json(UploadLink { present, url })))
}

/// Send a step's files to the URL that the server gave.
#[utoipa::path(put, path = "/aenv/v1/uploads/{hash}", security(()), params(Signed),
    request_body(content = String, content_type = "application/x-tar"), responses((status = 200)))]
async fn upload_files(
    User(control): User,
    Path(hash): Path<String>,
    request: Request,
) -> Result<()> {
    receive(&control, &hash, request).await
}

pub(crate) async fn receive(control: &Control, digest: &str, request: Request) -> Result<()> {
    if declared_length(&request).is_some_and(|length| length > MOST_CONTEXT_BYTES) {
        let message =
            format!("cannot take the context: it is over {} GiB", MOST_CONTEXT_BYTES >> 30);
        return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
    }
    let body = request.into_body().into_data_stream().map_err(io::Error::other);
    Ok(control.contexts.upload(digest, SyncIoBridge::new(StreamReader::new(body))).await?)
}
