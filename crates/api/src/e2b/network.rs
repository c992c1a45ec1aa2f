//! A sandbox's network settings.

use aenv_types::e2b::NetworkUpdate;
use axum::http::StatusCode;

use crate::auth::User;
use crate::error::Result;
use crate::extract::{Body, Path};
use crate::route::{Routes, SANDBOX};

pub(super) fn routes() -> Routes {
    routes! { update_network: SANDBOX }
}

/// Replace the outbound policy. What is left out is cleared.
#[utoipa::path(put, path = "/sandboxes/{id}/network", request_body = NetworkUpdate, responses((status = 204)))]
async fn update_network(
    User(control): User,
    Path(id): Path<String>,
    Body(update): Body<NetworkUpdate>,
) -> Result<StatusCode> {
    control.sandboxes.set_outbound(&id, update).await?;
    Ok(StatusCode::NO_CONTENT)
}
