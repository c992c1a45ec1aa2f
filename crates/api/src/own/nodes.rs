//! The nodes of a cluster.

use std::time::Duration;

use aenv_cluster::{Fleet, Member};
use aenv_control::access::require;
use aenv_types::Refusal;
use aenv_types::access::Need;
use aenv_types::fleet::{Drained, NodeEntry};
use aenv_types::peers::Call;
use axum::Json;
use axum::extract::FromRequestParts;
use axum::http::StatusCode;
use axum::http::request::Parts;

use crate::auth::caller;
use crate::error::{ApiError, Result};
use crate::extract::Path;
use crate::route::{Place, Routes};

const DRAIN_LIMIT: Duration = Duration::from_hours(6);

pub(super) fn routes() -> Routes {
    routes! {
        list_nodes: Place::Catalog,
        drain_node: Place::Catalog,
        undrain_node: Place::Catalog,
        give_up_node: Place::Catalog,
    }
}

/// The fleet as it is now, which only an admin may change. A gateway puts it among each request's extensions.
struct Nodes(Fleet);

impl<S: Send + Sync> FromRequestParts<S> for Nodes {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        require(&caller(parts)?, if parts.method.is_safe() { Need::Watch } else { Need::Admin })?;
        let fleet = parts.extensions.get::<Fleet>().cloned().ok_or_else(|| {
            ApiError::invalid("this server is a single machine, and has no nodes")
                .hint("`aenv serve --role` makes a cluster")
        })?;
        fleet.read(Duration::ZERO).await.map_err(Refusal::from)?;
        Ok(Self(fleet))
    }
}

pub(crate) fn named(fleet: &Fleet, name: &str) -> Result<Member> {
    fleet.named(name).ok_or_else(|| {
        ApiError::new(StatusCode::NOT_FOUND, format!("there is no node {name:.80?}"))
            .hint("`aenv node list` shows them all")
    })
}

/// List the nodes of a cluster, by name.
#[utoipa::path(get, path = "/aenv/v1/nodes", responses((status = 200, body = Vec<NodeEntry>)))]
async fn list_nodes(Nodes(fleet): Nodes) -> Json<Vec<NodeEntry>> {
    let mut nodes = Vec::from_iter(fleet.members().values().map(|member| member.entry.clone()));
    nodes.sort_by(|a, b| a.name.cmp(&b.name));
    Json(nodes)
}

/// Move a node's sandboxes to the others, with their memory, and give it no new ones.
#[utoipa::path(put, path = "/aenv/v1/nodes/{node}/drain", params(("node" = String, Path)), responses((status = 200, body = Drained)))]
async fn drain_node(Nodes(fleet): Nodes, Path(name): Path<String>) -> Result<Json<Drained>> {
    let node = named(&fleet, &name)?;
    set_drained(&fleet, &node, true).await?;
    if !node.is_live() {
        return Ok(Json(Drained::default()));
    }
    let drained = fleet.ask(&node, &Call::Drain, DRAIN_LIMIT).await;
    Ok(Json(drained.unwrap_or_else(|error| Err(node.silent(&error)))?))
}

/// Let a node that was drained take sandboxes again.
#[utoipa::path(delete, path = "/aenv/v1/nodes/{node}/drain", params(("node" = String, Path)), responses((status = 204)))]
async fn undrain_node(Nodes(fleet): Nodes, Path(name): Path<String>) -> Result<StatusCode> {
    set_drained(&fleet, &named(&fleet, &name)?, false).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn set_drained(fleet: &Fleet, node: &Member, drained: bool) -> aenv_control::Result<()> {
    fleet.catalog().nodes.set_drained(&node.entry.id, drained).await?;
    Ok(fleet.read(Duration::ZERO).await?)
}

/// Give up a node that is dead or stopped, and whose machine is off for good.
///
/// Sandboxes that were waiting for it end, or return to their last stored capture.
#[utoipa::path(delete, path = "/aenv/v1/nodes/{node}", params(("node" = String, Path)), responses((status = 204)))]
async fn give_up_node(Nodes(fleet): Nodes, Path(name): Path<String>) -> Result<StatusCode> {
    let node = named(&fleet, &name)?;
    if !fleet.catalog().nodes.give_up(&node.entry.id).await.map_err(Refusal::from)? {
        let message = format!("node {} is live", node.entry.name);
        return Err(ApiError::new(StatusCode::CONFLICT, message).hint("stop it first"));
    }
    Ok(StatusCode::NO_CONTENT)
}
