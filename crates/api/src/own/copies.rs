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
///
/// The body has `from` (`sandbox` or `checkpoint`) and `paths`, each with `path` and maybe `to`.
/// The reply lists as `missing` those that the source does not have, and as `dropped` what the
/// copies lack.
#[utoipa::path(post, path = "/aenv/v1/sandboxes/{id}/copies", params(("id" = String, Path)),
    request_body = Object, responses((status = 200, body = Object)))]
async fn copy_into(
    User(control): User,
    Path(id): Path<String>,
    Body(request): Body<CopyRequest>,
) -> Result<Json<Copied>> {
    Ok(Json(control.copies.copy(&id, request).await?))
}
