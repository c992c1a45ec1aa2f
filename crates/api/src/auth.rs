//! Who may call.

use std::fmt;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use subtle::ConstantTimeEq;

use crate::Shared;
use crate::error::{ApiError, Result};

pub(crate) const KEY_HEADER: &str = "x-api-key";

/// The server's API key.
pub struct Key(pub String);

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(..)")
    }
}

/// Compares in a time that says nothing of where they differ.
pub(crate) fn same(given: &[u8], secret: &str) -> bool {
    given.ct_eq(secret.as_bytes()).into()
}

pub(crate) fn presents(headers: &HeaderMap, name: &str, secret: &str) -> bool {
    headers.get(name).is_some_and(|given| same(given.as_bytes(), secret))
}

pub(crate) async fn require_key(
    State(api): Shared,
    request: Request,
    next: Next,
) -> Result<Response> {
    if presents(request.headers(), KEY_HEADER, &api.key.0) {
        return Ok(next.run(request).await);
    }
    let problem = if request.headers().contains_key(KEY_HEADER) { "wrong" } else { "missing" };
    Err(ApiError::new(StatusCode::UNAUTHORIZED, format!("the API key is {problem}"))
        .hint("`aenv env` on the server prints it"))
}
