//! What every handler on a node can reach.

use std::sync::Arc;

use aenv_control::ControlPlane;
use aenv_control::access::Gate;
use aenv_types::server::ServerInfo;

use crate::limits::Limits;

/// The parts that a node's routes are served from.
#[derive(Clone, Debug)]
pub struct Api {
    pub control: ControlPlane,
    pub gate: Gate,
    pub limits: Limits,
    pub info: ServerInfo,
}

/// Extracts the [`Api`], which each request has among its extensions.
pub(crate) type Shared = axum::Extension<Arc<Api>>;
