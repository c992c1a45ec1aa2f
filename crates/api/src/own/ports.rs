//! Raw TCP connections into a guest, and out of one.

use std::convert::Infallible;
use std::time::Duration;

use aenv_control::{Live, RouteError};
use aenv_types::forward::{Call, Forward, KEEPALIVE_SECONDS};
use aenv_types::{agent, causes};
use axum::Extension;
use axum::body::Body;
use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde_json::json;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::auth::User;
use crate::error::{ApiError, Result};
use crate::extract::{Path, Query};
use crate::proxy::streams;
use crate::route::{Audit, Place, Routes, SANDBOX};
use crate::state::Shared;

pub(super) fn routes() -> Routes {
    routes! {
        port: SANDBOX.audit(Audit::Always),
        forward: Place::EveryNode.audit(Audit::Always),
        take_call: SANDBOX,
    }
}

fn check(request: &Request, port: u16) -> Result<()> {
    if request.headers().get(header::UPGRADE).is_none_or(|protocol| protocol != "tcp") {
        return Err(ApiError::invalid("this route needs `Upgrade: tcp`"));
    }
    if [0, agent::PORT].contains(&port) {
        return Err(ApiError::invalid(format!("port {port} cannot be forwarded")));
    }
    Ok(())
}

fn carry(
    request: Request,
    guest: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    live: &Live,
) -> Response {
    streams::splice(hyper::upgrade::on(request), async { Ok(guest) }, live.route.ended());
    (StatusCode::SWITCHING_PROTOCOLS, [(header::CONNECTION, "upgrade"), (header::UPGRADE, "tcp")])
        .into_response()
}

fn unreachable(id: &str, port: u16, error: &RouteError) -> ApiError {
    let message = format!("cannot reach port {port} of sandbox {id}: {}", causes(error));
    ApiError::new(StatusCode::BAD_GATEWAY, message)
}

/// Carry a TCP connection to a guest's port.
///
/// Send `Connection: upgrade` and `Upgrade: tcp`, over HTTP/1.1.
#[utoipa::path(get, path = "/aenv/v1/sandboxes/{id}/ports/{port}",
    params(("id" = String, Path), ("port" = u16, Path)), responses((status = 101)))]
async fn port(
    User(control): User,
    Path((id, port)): Path<(String, u16)>,
    request: Request,
) -> Result<Response> {
    check(&request, port)?;
    let live = control.sandboxes.wake(&id).await?;
    let guest =
        live.route.dial(port, true).await.map_err(|error| unreachable(&id, port, &error))?;
    Ok(carry(request, guest, &live))
}

/// Have sandboxes listen on a port of their loopback, for as long as this reply is read.
///
/// Each line of the reply is empty, or tells of a connection to take. Ask again when the reply ends.
#[utoipa::path(get, path = "/aenv/v1/forwards", params(Forward),
    responses((status = 200, body = Call, content_type = "application/x-ndjson")))]
async fn forward(
    Extension(api): Shared,
    User(control): User,
    Query(forward): Query<Forward>,
) -> Result<Response> {
    let lines = stream::unfold(control.sandboxes.forward(forward).await?, async |mut calls| {
        let line = match tokio::time::timeout(Duration::from_secs(KEEPALIVE_SECONDS), calls.recv())
            .await
        {
            Ok(call) => format!("{}\n", json!(call?)),
            Err(_) => "\n".into(),
        };
        Some((Ok::<_, Infallible>(line), calls))
    });
    let lines = lines.take_until(api.control.node.host.stopping.clone().cancelled_owned());
    Ok(([(header::CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(lines)).into_response())
}

/// Take a connection that a guest has made to a forwarded port. It is 409 if none is waiting.
///
/// Send `Connection: upgrade` and `Upgrade: tcp`, over HTTP/1.1.
#[utoipa::path(get, path = "/aenv/v1/sandboxes/{id}/calls/{port}",
    params(("id" = String, Path), ("port" = u16, Path)), responses((status = 101)))]
async fn take_call(
    User(control): User,
    Path((id, port)): Path<(String, u16)>,
    request: Request,
) -> Result<Response> {
    check(&request, port)?;
    let live = control.sandboxes.wake(&id).await?;
    match live.route.accept(port).await {
        Ok(guest) => Ok(carry(request, guest, &live)),
        Err(RouteError::Closed) => {
            Err(ApiError::new(StatusCode::CONFLICT, "no connection is waiting"))
        }
        Err(error) => Err(unreachable(&id, port, &error)),
    }
}
