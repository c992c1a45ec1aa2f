//! Pulling and pushing images.

use std::convert::Infallible;

use aenv_types::pull::{PullRequest, PushRequest};
use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde_json::json;
use tokio::sync::mpsc;
use utoipa_axum::routes;

use crate::Shared;
use crate::error::Result;
use crate::extract::Body;
use crate::router::Routes;

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(pull)).routes(routes!(push))
}

/// Make a template from an image.
///
/// The body has `image` and `name`, and may have `cpus`, `memory_mib`, `disk_mib`,
/// `credentials` (`username`, `password`), `startup` (`command`, `ready`), `plain` and `if_missing`.
/// Each line of the reply is an event; the last is `done` or `failed`.
#[utoipa::path(post, path = "/aenv/v1/pulls", request_body = Object,
    responses((status = 200, body = String, content_type = "application/x-ndjson")))]
async fn pull(State(api): Shared, Body(request): Body<PullRequest>) -> Result<Response> {
    Ok(lines(api.control.pull(request).await?))
}

/// Write a template or a snapshot to a registry, as an overlaybd image.
///
/// The body has `template` and `image`, and may have `credentials` and `referrer`.
/// Each line of the reply is an event; the last is `done` or `failed`.
#[utoipa::path(post, path = "/aenv/v1/pushes", request_body = Object,
    responses((status = 200, body = String, content_type = "application/x-ndjson")))]
async fn push(State(api): Shared, Body(request): Body<PushRequest>) -> Result<Response> {
    Ok(lines(api.control.push(request).await?))
}

fn lines(mut events: mpsc::Receiver<impl Serialize + Send + 'static>) -> Response {
    let lines = futures_util::stream::poll_fn(move |context| {
        events
            .poll_recv(context)
            .map(|event| event.map(|event| Ok::<_, Infallible>(format!("{}\n", json!(event)))))
    });
    ([(header::CONTENT_TYPE, "application/x-ndjson")], axum::body::Body::from_stream(lines))
        .into_response()
}
