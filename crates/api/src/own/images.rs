//! Pulling and pushing images.

use std::convert::Infallible;

use aenv_types::pull::{PullEvent, PullRequest, PushEvent, PushRequest};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde_json::json;
use tokio::sync::mpsc;

use crate::auth::User;
use crate::error::Result;
use crate::extract::Body;
use crate::guard::Audited;
use crate::route::{Place, Routes};

pub(super) fn routes() -> Routes {
    routes! { pull: Place::AnyNode, push: Place::AnyNode }
}

/// Make a template from an image.
///
/// Each line of the reply is an event; the last is `done` or `failed`.
#[utoipa::path(post, path = "/aenv/v1/pulls", request_body = PullRequest,
    responses((status = 200, body = PullEvent, content_type = "application/x-ndjson")))]
async fn pull(User(control): User, Body(request): Body<PullRequest>) -> Result<Response> {
    let audited = Audited(format!("{} from {}", request.name, request.image));
    Ok((audited, lines(control.images.pull(request).await?)).into_response())
}

/// Write a template or a snapshot to a registry, as an overlaybd image.
///
/// Each line of the reply is an event; the last is `done` or `failed`.
#[utoipa::path(post, path = "/aenv/v1/pushes", request_body = PushRequest,
    responses((status = 200, body = PushEvent, content_type = "application/x-ndjson")))]
async fn push(User(control): User, Body(request): Body<PushRequest>) -> Result<Response> {
    let audited = Audited(format!("{} to {}", request.template, request.image));
    Ok((audited, lines(control.images.push(request).await?)).into_response())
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
