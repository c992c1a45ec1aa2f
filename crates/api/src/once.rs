//! Idempotency keys. A request that is sent again under the same key gets the first reply.
//!
//! The reply is stored only after the act, so a crash in between lets the request run again. The
//! routes that make sandboxes or checkpoints also record the key with what they make.

use std::convert::Infallible;

use aenv_control::access::Gate;
use aenv_types::{Kind, Refusal, causes};
use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use axum::body::{Body, HttpBody};
use axum::extract::{FromRequestParts, Request};
use axum::http::request::Parts;
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use base64::prelude::*;
use sha2::{Digest, Sha256};
use tracing::Instrument;

use crate::auth::KEY_HEADER;
use crate::error::{ApiError, Result};
use crate::route::{Place, Route};

const HEADER: &str = "idempotency-key";

/// The request's key, if it has one.
pub(crate) struct Once(pub Option<String>);

impl<S: Send + Sync> FromRequestParts<S> for Once {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> std::result::Result<Self, Infallible> {
        Ok(Self(parts.headers.get(HEADER).and_then(|key| key.to_str().ok()).map(str::to_owned)))
    }
}

/// Where a reply is stored, and the key that it is encrypted with. A reply may hold a new API key,
/// which the catalog must not reveal, so both come from the caller's own.
struct Slot {
    name: String,
    cipher: LessSafeKey,
}

impl Slot {
    fn of(route: Route, head: &Parts) -> Result<Option<Self>> {
        let Some(key) = head.headers.get(HEADER) else { return Ok(None) };
        let key = key.to_str().ok().filter(|key| (1..=255).contains(&key.len()));
        let key = key.ok_or_else(|| {
            ApiError::invalid("Idempotency-Key must have 1 to 255 ASCII characters")
        })?;
        // A create's key is kept with its sandbox, and is free again once that has ended.
        if head.method.is_safe() || route.place == Place::Create {
            return Ok(None);
        }
        let header = |name| head.headers.get(name).map(HeaderValue::as_bytes);
        let (caller, team) = (header(KEY_HEADER), header(aenv_types::access::TEAM_HEADER));
        let request = format!("{} {} {key} {team:?} {caller:?}", head.method, head.uri.path());
        let request = [&request, head.uri.query().unwrap_or_default()].join(" ");
        let derive =
            |purpose: &str| Sha256::new().chain_update(purpose).chain_update(&request).finalize();
        let cipher =
            UnboundKey::new(&AES_256_GCM, &derive("cipher")).expect("a digest has 256 bits");
        Ok(Some(Self { name: hex::encode(derive("name")), cipher: LessSafeKey::new(cipher) }))
    }

    fn seal(&self, status: StatusCode, body: &[u8]) -> Option<String> {
        let (nonce, mut sealed) = (
            aenv_types::random_bytes::<NONCE_LEN>(),
            [&status.as_u16().to_be_bytes(), body].concat(),
        );
        let unique = Nonce::assume_unique_for_key(nonce);
        self.cipher.seal_in_place_append_tag(unique, Aad::empty(), &mut sealed).ok()?;
        Some(BASE64_STANDARD.encode([&nonce[..], &sealed].concat()))
    }

    fn open(&self, stored: &str) -> Option<Response> {
        let mut stored = BASE64_STANDARD.decode(stored).ok()?;
        let (nonce, sealed) = stored.split_first_chunk_mut()?;
        let nonce = Nonce::assume_unique_for_key(*nonce);
        let opened = self.cipher.open_in_place(nonce, Aad::empty(), sealed).ok()?;
        let (status, body) = opened.split_first_chunk()?;
        let status = StatusCode::from_u16(u16::from_be_bytes(*status)).ok()?;
        Some((status, [(header::CONTENT_TYPE, "application/json")], body.to_vec()).into_response())
    }
}

/// Runs the request, unless it has succeeded before. One with a key goes on when its client has
/// left, and a repeat waits for it.
pub(crate) async fn run(
    gate: &Gate,
    route: Route,
    head: Parts,
    body: Body,
    next: Next,
) -> Result<Response> {
    let slot = Slot::of(route, &head)?;
    let request = Request::from_parts(head, body);
    let Some(slot) = slot else { return Ok(next.run(request).await) };
    let (gate, (reply, replied)) = (gate.clone(), tokio::sync::oneshot::channel());
    let work = async move {
        let _alone = gate.replies().lock(&slot.name).await;
        match gate.replies().find(&slot.name).await {
            Ok(None) => {}
            Ok(Some(stored)) => {
                let damaged = || Refusal::new(Kind::Fault, "the stored reply to it is damaged");
                return drop(reply.send(slot.open(&stored).ok_or_else(damaged)));
            }
            Err(refusal) => return drop(reply.send(Err(refusal))),
        }
        let (head, body) = next.run(request).await.into_parts();
        // A reply of unknown length is a stream of progress. Its work is safe to repeat.
        if !head.status.is_success()
            || body.size_hint().exact().is_none()
                && !head.headers.contains_key(header::CONTENT_LENGTH)
        {
            return drop(reply.send(Ok(Response::from_parts(head, body))));
        }
        let (status, body) = (head.status, axum::body::to_bytes(body, usize::MAX).await);
        let sealed = body.as_ref().ok().and_then(|body| slot.seal(status, body));
        let body = body.map_err(|error| Refusal::new(Kind::Fault, causes(&error)));
        drop(reply.send(body.map(|body| Response::from_parts(head, body.into()))));
        if let Some(sealed) = sealed
            && let Err(refusal) = gate.replies().keep(&slot.name, &sealed).await
        {
            tracing::warn!("cannot store the reply to a request with a key: {refusal}");
        }
    };
    tokio::spawn(work.in_current_span());
    let panicked = || Err(Refusal::new(Kind::Fault, "its task failed; the server's log says why"));
    Ok(replied.await.unwrap_or_else(|_| panicked())?)
}
