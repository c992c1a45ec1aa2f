//! Checking a request that has a signed URL in place of its sandbox's token.

use aenv_control::SignedUrl;
use aenv_types::now;
use axum::extract::Request;
use axum::http::Method;

use super::failure::Failure;

/// The request's signature, and whether the request writes.
pub(crate) fn of<B>(request: &Request<B>) -> Result<(SignedUrl, bool), Failure> {
    let unsigned = || {
        Failure::unauthorized("the request has neither an access token nor a readable signature")
    };
    let signed = request.uri().query().and_then(SignedUrl::parse).ok_or_else(unsigned)?;
    Ok((signed, ![Method::GET, Method::HEAD].contains(request.method())))
}

pub(super) fn check<B>(request: &Request<B>, token: &str) -> Result<(), Failure> {
    let (signed, writes) = of(request)?;
    if !signed.is_by(token, writes) {
        return Err(Failure::unauthorized("invalid signature"));
    }
    if signed.signature_expiration.is_some_and(|at| at < now().timestamp()) {
        return Err(Failure::unauthorized("signature is already expired"));
    }
    Ok(())
}

pub(crate) fn no_signer() -> Failure {
    Failure::unauthorized("invalid signature, or its sandbox is not running")
}
