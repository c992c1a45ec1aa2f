//! What a handler asks of its caller. These are the only ways to a [`Control`], so no route can
//! forget its role or its team.

use std::sync::Arc;

use aenv_control::access::{Gate, require};
use aenv_control::{Control, Records};
use aenv_types::access::{Caller, Need};
use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode};
use subtle::ConstantTimeEq;

use crate::error::{ApiError, Result};
use crate::state::Api;

pub(crate) const KEY_HEADER: &str = "x-api-key";

/// Compares in a time that says nothing of where they differ.
pub(crate) fn same(given: &[u8], secret: &str) -> bool {
    given.ct_eq(secret.as_bytes()).into()
}

pub(crate) fn presents(headers: &HeaderMap, name: &str, secret: &str) -> bool {
    headers.get(name).is_some_and(|given| same(given.as_bytes(), secret))
}

macro_rules! extractor {
    ($(#[$doc:meta])* $name:ident, $need:expr) => {
        $(#[$doc])*
        pub(crate) struct $name(pub Control);

        impl<S: Send + Sync> FromRequestParts<S> for $name {
            type Rejection = ApiError;

            async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
                let api: Arc<Api> = parts.extensions.get().cloned().ok_or_else(nobody)?;
                Ok(Self(api.control.bind(caller(parts)?, $need)?))
            }
        }
    };
}

extractor!(
    /// Any key. The reply must hold no token and no content.
    Reader, Need::Read
);
extractor!(
    /// Any key but a read-only one.
    User, Need::Use
);
extractor!(
    /// An admin's key or one of the team `default`, for figures of the whole server.
    Watcher, Need::Watch
);
extractor!(
    /// An admin's key, for all else that concerns the whole server.
    Admin, Need::Admin
);

/// An admin's key, for a route that needs no node. Others are refused before the body is read.
pub(crate) struct AsAdmin(pub Caller);

impl<S: Send + Sync> FromRequestParts<S> for AsAdmin {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let caller = caller(parts)?;
        require(&caller, Need::Admin)?;
        Ok(Self(caller))
    }
}

/// Any key, for a route that needs no node.
pub(crate) struct CatalogReader(pub Records);

impl<S: Send + Sync> FromRequestParts<S> for CatalogReader {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let (caller, gate) = (caller(parts)?, parts.extensions.get::<Gate>());
        Ok(Self(gate.ok_or_else(nobody)?.records(caller)))
    }
}

pub(crate) fn nobody() -> ApiError {
    ApiError::new(StatusCode::UNAUTHORIZED, "the request has no proved caller")
}

/// A route that was mounted outside the guard has no caller, and so serves nobody.
pub(crate) fn caller(parts: &Parts) -> Result<Caller> {
    parts.extensions.get().cloned().ok_or_else(nobody)
}
