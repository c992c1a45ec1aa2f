//! The files of a `COPY` step. The SDKs send them without the API key, so the URL is signed.

use std::io;

use aenv_types::build::MOST_CONTEXT_BYTES;
use aenv_types::now;
use axum::Json;
use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use futures_util::TryStreamExt;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tokio_util::io::{StreamReader, SyncIoBridge};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use crate::error::{ApiError, Result};
use crate::extract::{Path, Query};
use crate::router::Routes;
use crate::{Api, Shared, auth};

const VALID_SECONDS: i64 = 3600;

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(find_files))
}

pub(crate) fn open_routes() -> Routes {
    Routes::new().routes(routes!(upload_files))
}

/// The key is hashed in twice, so that a signature cannot be extended.
fn signature(api: &Api, hash: &str, expires: i64) -> String {
    let keyed = || Sha256::new_with_prefix(&api.key.0);
    let inner = keyed().chain_update(format!(" upload {hash} {expires}")).finalize();
    keyed().chain_update(inner).finalize().iter().map(|byte| format!("{byte:02x}")).collect()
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
    State(api): Shared,
    Path((_template, hash)): Path<(String, String)>,
    request: Request,
) -> Result<(StatusCode, Json<UploadLink>)> {
    let present = api.control.has_upload(&hash)?;
    let expires = now().timestamp() + VALID_SECONDS;
    let (origin, signature) = (origin(&api, &request)?, signature(&api, &hash, expires));
    let url = format!("{origin}/aenv/v1/uploads/{hash}?expires={expires}&signature={signature}");
    Ok((StatusCode::CREATED, Json(UploadLink { present, url })))
}

/// A URL that lacks these is unsigned, not malformed.
#[derive(Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(default, deny_unknown_fields)]
struct Signed {
    expires: i64,
    signature: String,
}

/// Send a step's files to the URL that the server gave.
#[utoipa::path(put, path = "/aenv/v1/uploads/{hash}", security(()), params(("hash" = String, Path), Signed),
    request_body(content = String, content_type = "application/x-tar"), responses((status = 200)))]
async fn upload_files(
    State(api): Shared,
    Path(hash): Path<String>,
    Query(signed): Query<Signed>,
    request: Request,
) -> Result<()> {
    let genuine = auth::same(signed.signature.as_bytes(), &signature(&api, &hash, signed.expires));
    if !genuine || signed.expires < now().timestamp() {
        return Err(ApiError::new(
            StatusCode::UNAUTHORIZED,
            "the upload's signature is wrong or has expired",
        ));
    }
    receive(&api, &hash, request).await
}

pub(crate) async fn receive(api: &Api, digest: &str, request: Request) -> Result<()> {
    let length = request.headers().get(header::CONTENT_LENGTH);
    let length = length.and_then(|length| length.to_str().ok()?.parse::<u64>().ok());
    if length.is_some_and(|length| length > MOST_CONTEXT_BYTES) {
        let message =
            format!("cannot take the context: it is over {} GiB", MOST_CONTEXT_BYTES >> 30);
        return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
    }
    let body = request.into_body().into_data_stream().map_err(io::Error::other);
    Ok(api.control.upload(digest, SyncIoBridge::new(StreamReader::new(body))).await?)
}
