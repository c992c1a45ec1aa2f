//! What the server says of itself.

use aenv_types::server::ServerInfo;
use axum::{Extension, Json};
use serde::Serialize;
use utoipa::ToSchema;

use crate::auth::Reader;
use crate::route::{Place, Proof, Routes};
use crate::state::Shared;

pub(super) fn routes() -> Routes {
    routes! {
        health: Place::Catalog.key(Proof::None),
        server: Place::AnyNode,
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
