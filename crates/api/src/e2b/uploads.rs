//! The files of a `COPY` step. The SDKs send them without the API key, so the URL is signed.

use std::io;

use aenv_control::Control;
use aenv_control::access::Gate;
use aenv_types::access::{Caller, Key, KeyHash};
use aenv_types::build::MOST_CONTEXT_BYTES;
use aenv_types::{Team, now};
use axum::Json;
use axum::extract::{Request, State};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use futures_util::TryStreamExt;
use hmac::{Hmac, KeyInit, Mac};
use serde::{Deserialize, Serialize};
use sha2::Sha256;
use tokio_util::io::{StreamReader, SyncIoBridge};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use crate::auth::User;
use crate::error::{ApiError, Result};
use crate::extract::{Path, declared_length};
use crate::router::Routes;
use crate::{Api, Shared, auth};

const VALID_SECONDS: i64 = 3600;
const SIGNED_PATH: &str = "/aenv/v1/uploads/";

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(find_files)).routes(routes!(upload_files))
}

pub(crate) fn is_signed_route(path: &str) -> bool {
    path.starts_with(SIGNED_PATH)
}

/// It is made with the hash of the key that asked, so any gateway can check it, and it is revoked
/// with that key.
fn signature(key: &KeyHash, team: &str, hash: &str, expires: i64) -> String {
    let mac = Hmac::<Sha256>::new_from_slice(key.0.as_bytes()).expect("any length will do");
    hex::encode(mac.chain_update(format!("upload {team} {hash} {expires}")).finalize().into_bytes())
}

/// The key that got this URL, and the team that it got it for.
pub(crate) async fn signer(gate: &Gate, head: &Parts) -> Result<(KeyHash, Key, Team)> {
    let wrong = || {
        ApiError::new(StatusCode::UNAUTHORIZED, "the upload's signature is wrong or has expired")
    };
    let signed = axum::extract::Query::<Signed>::try_from_uri(&head.uri).map_err(|_| wrong())?;
    let (id, team) = signed.key.parse().ok().zip(signed.team.parse().ok()).ok_or_else(wrong)?;
    let (secret, key) = gate.key_with_id(&id).await?.ok_or_else(wrong)?;
    let hash = head.uri.path().strip_prefix(SIGNED_PATH).unwrap_or_default();
    let genuine = signature(&secret, &signed.team, hash, signed.expires);
    if !auth::same(signed.signature.as_bytes(), &genuine) || signed.expires < now().timestamp() {
        return Err(wrong());
    }
    Ok((secret, key, team))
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
    User(control): User,
    Path((_template, hash)): Path<(String, String)>,
    request: Request,
) -> Result<(StatusCode, Json<UploadLink>)> {
    let present = control.has_upload(&hash).await?;
    let expires = now().timestamp() + VALID_SECONDS;
    let (Caller { team, key, hash: secret, .. }, origin) =
        (control.caller(), origin(&api, &request)?);
    let signature = signature(secret, team.as_str(), &hash, expires);
    let url = format!(
        "{origin}{SIGNED_PATH}{hash}?team={team}&key={key}&expires={expires}&signature={signature}"
    );
    Ok((StatusCode::CREATED, Json(UploadLink { present, url })))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
struct Signed {
    team: String,
    /// The id of the key that got the URL.
    key: String,
    expires: i64,
    signature: String,
}

/// Send a step's files to the URL that the server gave.
#[utoipa::path(put, path = "/aenv/v1/uploads/{hash}", security(()), params(("hash" = String, Path), Signed),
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
    Ok(control.upload(digest, SyncIoBridge::new(StreamReader::new(body))).await?)
}
