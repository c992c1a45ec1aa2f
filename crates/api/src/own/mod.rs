//! aenv's own routes.

pub(crate) mod access;
mod builds;
mod checkpoints;
mod copies;
pub(crate) mod ends;
mod history;
mod images;
pub(crate) mod node;
pub(crate) mod nodes;
mod runs;
mod storage;
pub(crate) mod trees;

use aenv_control::RouteError;
use aenv_types::server::ServerInfo;
use aenv_types::{agent, causes};
use axum::Json;
use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use utoipa_axum::routes;

use crate::auth::{Reader, User};
use crate::error::{ApiError, Result};
use crate::extract::Path;
use crate::router::Routes;
use crate::{Shared, proxy};

pub(crate) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(server))
        .routes(routes!(port))
        .merge(builds::routes())
        .merge(checkpoints::routes())
        .merge(copies::routes())
        .merge(history::routes())
        .merge(runs::routes())
        .merge(images::routes())
        .merge(node::routes())
        .merge(storage::routes())
}

/// Whether the server is up.
#[utoipa::path(get, path = "/health", security(()), responses((status = 200, body = Object)))]
pub(crate) async fn health() -> Json<Value> {
    Json(json!({"status": "ok"}))
}

/// The server's version, runtime and domain.
#[utoipa::path(get, path = "/aenv/v1/server", responses((status = 200, body = Object)))]
async fn server(State(api): Shared, _: Reader) -> Json<ServerInfo> {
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
    let live = control.wake(&id).await?;
    let guest = live.route.dial(port, true).await.map_err(|error: RouteError| {
        ApiError::new(
            StatusCode::BAD_GATEWAY,
            format!("cannot reach port {port} of sandbox {id}: {}", causes(&error)),
        )
    })?;
    proxy::splice(hyper::upgrade::on(request), async { Ok(guest) }, live.route.ended());
    Ok((
        StatusCode::SWITCHING_PROTOCOLS,
        [(header::CONNECTION, "upgrade"), (header::UPGRADE, "tcp")],
    )
        .into_response())
}
