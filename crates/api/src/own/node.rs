//! The node's memory, pools and metrics.

use aenv_types::server::{NodeStatus, PoolSize};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::{Extension, Json};

use crate::auth::{Admin, Watcher};
use crate::error::Result;
use crate::extract::{Body, Path};
use crate::route::{Place, Proof, Routes};
use crate::state::Shared;

pub(crate) const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub(super) fn routes() -> Routes {
    routes! {
        status: Place::NamedNode,
        set_pool: Place::NamedNode,
        metrics: Place::Gateway.key(Proof::HeaderOrBearer),
    }
}

/// What the node's memory is spent on.
#[utoipa::path(get, path = "/aenv/v1/node", responses((status = 200, body = NodeStatus)))]
async fn status(Extension(api): Shared, _: Admin) -> Json<NodeStatus> {
    Json(api.control.node.status())
}

/// Keep guests of a template ready, whatever the demand, until the server stops.
#[utoipa::path(put, path = "/aenv/v1/pools/{template}", request_body = PoolSize, responses((status = 204)))]
async fn set_pool(
    Admin(control): Admin,
    Path(template): Path<String>,
    Body(size): Body<PoolSize>,
) -> Result<StatusCode> {
    control.pools.set_pool(&template, size).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Metrics for Prometheus.
#[utoipa::path(get, path = "/metrics", responses((status = 200, body = String, content_type = "application/openmetrics-text")))]
async fn metrics(Extension(api): Shared, _: Watcher) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, OPEN_METRICS)], api.control.node.metrics())
}
