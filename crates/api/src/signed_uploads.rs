//! The URLs to which E2B's SDKs send a build's files. They send no API key there, so each is signed.

use aenv_control::access::Gate;
use aenv_types::access::{Caller, Key, KeyHash};
use aenv_types::{Team, now};
use axum::http::StatusCode;
use axum::http::request::Parts;
use hmac::{Hmac, KeyInit, Mac};
use serde::Deserialize;
use sha2::Sha256;
use utoipa::IntoParams;

use crate::auth;
use crate::error::{ApiError, Result};

const VALID_SECONDS: i64 = 3600;

const SIGNED_PATH: &str = "/aenv/v1/uploads/";

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub(crate) struct Signed {
    team: String,
    /// The id of the key that got the URL.
    key: String,
    expires: i64,
    signature: String,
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

/// The path and query at which `caller` may send the files that have this hash.
pub(crate) fn path(Caller { team, key, hash: secret, .. }: &Caller, hash: &str) -> String {
    let expires = now().timestamp() + VALID_SECONDS;
    let signature = signature(secret, team.as_str(), hash, expires);
    format!("{SIGNED_PATH}{hash}?team={team}&key={key}&expires={expires}&signature={signature}")
}
