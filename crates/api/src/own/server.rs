//! What the server says of itself, and raw connections to a guest's ports.

use aenv_control::RouteError;
use aenv_types::server::ServerInfo;
use aenv_types::{agent, causes};
use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde::Serialize;
use utoipa::ToSchema;

use crate::auth::{Reader, User};
use crate::error::{ApiError, Result};
use crate::extract::Path;
use crate::proxy::streams;
use crate::route::{Audit, Place, Proof, Routes, SANDBOX};
use crate::state::Shared;

pub(super) fn routes() -> Routes {
    routes! {
        health: Place::Catalog.key(Proof::None),
        server: Place::AnyNode,
        port: SANDBOX.audit(Audit::Always),
    }
}

/// Whether the server is up.
#[utoipa::path(get, path = "/health", security(()), responses((status = 200, body = Health)))]
pub(crate) async fn health() -> Json<Health> {
    Json(Health { status: "ok" })
}

#[derive(Serialize, ToSchema)]
pub(crate) struct Health {
    status: &'static str,
}

/// The server's version, runtime and domain.
#[utoipa::path(get, path = "/aenv/v1/server", responses((status = 200, body = ServerInfo)))]
async fn server(Extension(api): Shared, _: Reader) -> Json<ServerInfo> {
    Json(api.info.clone())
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
    if request.headers().get(header::UPGRADE).is_none_or(|protocol| protocol != "tcp") {
        return Err(ApiError::invalid("this route needs `Upgrade: tcp`"));
    }
    if [0, agent::PORT].contains(&port) {
        return Err(ApiError::invalid(format!("port {port} cannot be forwarded")));
    }
    let live = control.sandboxes.wake(&id).await?;
    let guest = live.route.dial(port, true).await.map_err(|error: RouteError| {
        ApiError::new(
            StatusCode::BAD_GATEWAY,
            format!("cannot reach port {port} of sandbox {id}: {}", causes(&error)),
        )
    })?;
    streams::splice(hyper::upgrade::on(request), async { Ok(guest) }, live.route.ended());
    Ok((
        StatusCode::SWITCHING_PROTOCOLS,
        [(header::CONNECTION, "upgrade"), (header::UPGRADE, "tcp")],
    )
        .into_response())
}
