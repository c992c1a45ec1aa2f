//! Copying files between sandboxes.

use aenv_types::copy::{Copied, CopyRequest};
use axum::Json;

use crate::auth::User;
use crate::error::Result;
use crate::extract::{Body, Path};
use crate::route::{Routes, SANDBOX};

pub(super) fn routes() -> Routes {
    routes! { copy_into: SANDBOX }
}

/// Replace files or directories of a sandbox with those of another, or of a checkpoint.
#[utoipa::path(post, path = "/aenv/v1/sandboxes/{id}/copies", request_body = CopyRequest, responses((status = 200, body = Copied)))]
async fn copy_into(
    User(control): User,
    Path(id): Path<String>,
    Body(request): Body<CopyRequest>,
) -> Result<Json<Copied>> {
    Ok(Json(control.copies.copy(&id, request).await?))
}
