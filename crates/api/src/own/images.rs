//! Pulling images.

use std::convert::Infallible;

use aenv_types::pull::PullRequest;
use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use serde_json::json;
use utoipa_axum::routes;

use crate::Shared;
use crate::error::Result;
use crate::extract::Body;
use crate::router::Routes;

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(pull))
}

/// Make a template from an image.
///
/// The body has `image` and `name`, and may have `cpus`, `memory_mib`, `credentials`
/// (`username`, `password`) and `startup` (`command`, `ready`).
/// Each line of the reply is an event; the last is `done` or `failed`.
#[utoipa::path(post, path = "/aenv/v1/pulls", request_body = Object,
    responses((status = 200, body = String, content_type = "application/x-ndjson")))]
async fn pull(State(api): Shared, Body(request): Body<PullRequest>) -> Result<Response> {
    let mut events = api.control.pull(request).await?;
    let lines = futures_util::stream::poll_fn(move |context| {
        events
            .poll_recv(context)
            .map(|event| event.map(|event| Ok::<_, Infallible>(format!("{}\n", json!(event)))))
    });
    Ok(([(header::CONTENT_TYPE, "application/x-ndjson")], axum::body::Body::from_stream(lines))
        .into_response())
}
