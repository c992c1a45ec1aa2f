//! Starting a sandbox from a template or an image.

use aenv_control::Control;
use aenv_types::e2b::{NewSandbox, Started};
use axum::http::StatusCode;
use axum::{Extension, Json};

use super::lifecycle::{V1_TIMEOUT, V2_TIMEOUT};
use crate::auth::User;
use crate::error::Result;
use crate::extract::Body;
use crate::guard::Audited;
use crate::once::Once;
use crate::route::{Place, Routes};
use crate::state::{Api, Shared};

pub(super) fn routes() -> Routes {
    routes! { create_v1: Place::Create, create: Place::Create }
}

type Reply = Result<(StatusCode, Audited, Json<Started>)>;

/// Start a sandbox. The timeout is 15 s unless it is given.
#[utoipa::path(post, path = "/sandboxes", request_body = NewSandbox,
    params(("Idempotency-Key" = Option<String>, Header)), responses((status = 201, body = Started)))]
async fn create_v1(
    Extension(api): Shared,
    User(control): User,
    Once(key): Once,
    Body(new): Body<NewSandbox>,
) -> Reply {
    start(&api, &control, key, new, V1_TIMEOUT).await
}

/// Start a sandbox. The timeout is 300 s unless it is given.
#[utoipa::path(post, path = "/v2/sandboxes", request_body = NewSandbox,
    params(("Idempotency-Key" = Option<String>, Header)), responses((status = 201, body = Started)))]
async fn create(
    Extension(api): Shared,
    User(control): User,
    Once(key): Once,
    Body(new): Body<NewSandbox>,
) -> Reply {
    start(&api, &control, key, new, V2_TIMEOUT).await
}

async fn start(
    api: &Api,
    control: &Control,
    idempotency_key: Option<String>,
    new: NewSandbox,
    usual_timeout: u32,
) -> Reply {
    let new = NewSandbox { timeout: new.timeout.or(Some(usual_timeout)), ..new };
    let sandbox = control.starts.create(new, idempotency_key).await?;
    Ok((
        StatusCode::CREATED,
        Audited(sandbox.id.to_string()),
        Json(Started::of(&api.info.domain, &sandbox)),
    ))
}
