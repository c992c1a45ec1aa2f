//! The text that a client keeps with a sandbox.

use aenv_types::e2b::Note;
use axum::http::StatusCode;

use crate::auth::User;
use crate::error::Result;
use crate::extract::{Body, Path};
use crate::route::{Routes, SANDBOX};

pub(super) fn routes() -> Routes {
    routes! { set_note: SANDBOX }
}

/// Replace a sandbox's note, which its details show to keys that may use it.
#[utoipa::path(put, path = "/aenv/v1/sandboxes/{id}/note", request_body = Note, responses((status = 204)))]
async fn set_note(
    User(control): User,
    Path(id): Path<String>,
    Body(Note { note }): Body<Note>,
) -> Result<StatusCode> {
    control.sandboxes.set_note(&id, note).await?;
    Ok(StatusCode::NO_CONTENT)
}
