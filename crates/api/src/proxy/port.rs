//! Requests for a server that the user runs in a guest.

use aenv_control::{Route, RouteError};
use aenv_types::causes;
use aenv_types::sandbox::Ingress;
use axum::extract::Request;
use axum::http::request::Parts;
use axum::http::{HeaderValue, StatusCode, Uri, Version, header};
use axum::response::Response;
use futures_util::TryFutureExt;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};

use super::failure::Failure;
use super::streams::{from_guest, keep_upgrade, remove_hop_headers, spawn_until, splice, to_guest};
use super::target::{self, PORT_HEADER, SANDBOX_HEADER};
use super::{agent, unverified};
use crate::auth;
use crate::state::Api;

const INTERPRETER_PORT: u16 = 49999;
const TOKEN_HEADER: &str = "e2b-traffic-access-token";

pub(super) async fn forward(
    api: &Api,
    id: &str,
    port: u16,
    mut request: Request,
) -> Result<Response, Failure> {
    let sandbox = api.control.sandboxes.sandbox(id).await?;
    let ingress = &sandbox.settings.ingress;
    if ingress
        .token
        .as_deref()
        .is_some_and(|token| !auth::presents(request.headers(), TOKEN_HEADER, token))
    {
        let message = "this sandbox's ports need its token in E2B-Traffic-Access-Token";
        return Err(Failure::new(StatusCode::FORBIDDEN, message));
    }
    if runs_code(port, request.uri().path()) {
        agent::require_token(&sandbox, request.headers())?;
    }
    // The SDKs send these to some ports too. A guest's server may use the same names for its own.
    let headers = request.headers_mut();
    let token = sandbox.settings.agent_token.as_deref();
    if token.is_some_and(|token| auth::presents(headers, agent::TOKEN_HEADER, token)) {
        headers.remove(agent::TOKEN_HEADER);
    }
    if headers.get(auth::KEY_HEADER).is_some_and(|given| api.gate.is_key(given.as_bytes())) {
        headers.remove(auth::KEY_HEADER);
    }
    let route = api.control.sandboxes.wake(id).await?.route;
    let stream = route.dial(port, !ingress.hide_loopback).await?;
    let exchange = async {
        if ingress.https_ports.contains(&port) {
            let stream = unverified::connect(stream).await.map_err(|error| guest_failed(&error))?;
            exchange(stream, &route, ingress, port, request).await
        } else {
            exchange(stream, &route, ingress, port, request).await
        }
    };
    tokio::select! {
        biased;
        end = route.ended() => Err(RouteError::Ended(end).into()),
        response = exchange => response,
    }
}

/// The code interpreter is as powerful as the agent, and so needs the same token. The SDK sends
/// that only with code, so what merely manages its contexts has to stay open.
fn runs_code(port: u16, path: &str) -> bool {
    let is_plain = !path.contains(['.', '%']);
    let is_open = path == "/health" || path == "/contexts" || path.starts_with("/contexts/");
    port == INTERPRETER_PORT && !(is_plain && is_open)
}

fn guest_failed(error: &dyn std::error::Error) -> Failure {
    Failure::bad_gateway(format!(
        "the server on this port of the sandbox failed: {}",
        causes(error)
    ))
}

async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    route: &Route,
    ingress: &Ingress,
    port: u16,
    mut request: Request,
) -> Result<Response, Failure> {
    // `Host` and not `host`, as E2B sends it: hand-written servers often compare names exactly.
    let handshake = http1::Builder::new().title_case_headers(true).handshake(TokioIo::new(stream));
    let (mut sender, connection) = handshake.await.map_err(|error| guest_failed(&error))?;
    spawn_until(route.ended(), connection.with_upgrades());

    let client = hyper::upgrade::on(&mut request);
    let host = target::host(&request).and_then(|host| HeaderValue::try_from(host).ok());
    let (mut head, body) = request.into_parts();
    rewrite(&mut head, host, ingress, port);
    let reply = sender.send_request(Request::from_parts(head, to_guest(body)));
    let mut reply = reply.await.map_err(|error| guest_failed(&error))?;

    if reply.status() == StatusCode::SWITCHING_PROTOCOLS {
        splice(client, hyper::upgrade::on(&mut reply).map_ok(TokioIo::new), route.ended());
        return Ok(reply.map(|_| axum::body::Body::empty()));
    }
    remove_hop_headers(reply.headers_mut());
    *reply.version_mut() = Version::HTTP_11;
    Ok(reply.map(|body| from_guest(body, route.ended())))
}

/// Makes the request one of HTTP/1.1 that holds none of this server's tokens.
fn rewrite(head: &mut Parts, host: Option<HeaderValue>, ingress: &Ingress, port: u16) {
    let headers = &mut head.headers;
    keep_upgrade(headers);
    for name in [TOKEN_HEADER, SANDBOX_HEADER, PORT_HEADER] {
        headers.remove(name);
    }
    // HTTP/2 may split the cookies into several headers, which HTTP/1.1 may not.
    let cookies: Vec<_> =
        headers.get_all(header::COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if cookies.len() > 1
        && let Ok(joined) = HeaderValue::from_bytes(&cookies.join(&b"; "[..]))
    {
        headers.insert(header::COOKIE, joined);
    }
    let mask = ingress.host_mask.as_ref().map(|mask| mask.replace("${PORT}", &port.to_string()));
    let mask = mask.and_then(|mask| HeaderValue::try_from(mask).ok());
    if let Some(original) = host.as_ref().filter(|_| mask.is_some()) {
        headers.insert("x-forwarded-host", original.clone());
    }
    if let Some(host) = mask.or(host) {
        headers.insert(header::HOST, host);
    }
    head.uri = head.uri.path_and_query().cloned().map(Uri::from).unwrap_or_default();
    head.version = Version::HTTP_11;
}
