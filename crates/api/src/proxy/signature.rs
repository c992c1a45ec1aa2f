//! Signed URLs, which give one file to somebody who has no token.

use aenv_control::Plane;
use aenv_types::{SandboxId, now};
use axum::extract::{Query, Request};
use axum::http::{Method, Uri};
use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use serde::Deserialize;
use sha2::{Digest, Sha256};

use super::failure::Failure;
use crate::{Api, auth};

#[derive(Debug, Deserialize)]
pub(crate) struct Signed {
    #[serde(default)]
    path: String,
    #[serde(default)]
    username: String,
    signature: String,
    signature_expiration: Option<i64>,
    #[serde(skip)]
    pub writes: bool,
}

impl Signed {
    pub fn of<B>(request: &Request<B>) -> Result<Self, Failure> {
        Self::in_uri(request.uri(), ![Method::GET, Method::HEAD].contains(request.method()))
    }

    pub fn in_uri(uri: &Uri, writes: bool) -> Result<Self, Failure> {
        let Query(signed) = Query::<Self>::try_from_uri(uri).map_err(|_| {
            Failure::unauthorized(
                "the request has neither an access token nor a readable signature",
            )
        })?;
        Ok(Self { writes, ..signed })
    }

    fn is_by(&self, token: &str) -> bool {
        let operation = if self.writes { "write" } else { "read" };
        let mut text = format!("{}:{operation}:{}:{token}", self.path, self.username);
        text.extend(self.signature_expiration.map(|at| format!(":{at}")));
        let expected = format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(Sha256::digest(text)));
        auth::same(self.signature.as_bytes(), &expected)
    }

    pub fn check(&self, token: &str) -> Result<(), Failure> {
        if !self.is_by(token) {
            return Err(Failure::unauthorized("invalid signature"));
        }
        if self.signature_expiration.is_some_and(|at| at < now().timestamp()) {
            return Err(Failure::unauthorized("signature is already expired"));
        }
        Ok(())
    }

    /// The running sandbox whose token made the signature.
    pub fn signer(&self, plane: &Plane) -> Option<SandboxId> {
        let found = plane.unpaused().into_iter().find(|sandbox| {
            sandbox.settings.agent_token.as_deref().is_some_and(|token| self.is_by(token))
        });
        found.map(|sandbox| sandbox.id.clone())
    }
}

pub(crate) fn no_signer() -> Failure {
    Failure::unauthorized("invalid signature, or its sandbox is not running")
}

pub(super) fn find_sandbox(api: &Api, request: &Request) -> Result<String, Failure> {
    Signed::of(request)?.signer(&api.control).map(String::from).ok_or_else(no_signer)
}
