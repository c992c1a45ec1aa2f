//! Pulling, pushing, listing and naming images.

use std::convert::Infallible;

use aenv_types::image::{ImageInfo, NewImage};
use aenv_types::pull::{PullEvent, PullRequest, PushEvent, PushRequest};
use axum::Json;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::mpsc;
use utoipa::IntoParams;

use crate::auth::User;
use crate::error::Result;
use crate::extract::{Body, Query};
use crate::guard::Audited;
use crate::route::{Place, Routes};

pub(super) fn routes() -> Routes {
    routes! { pull: Place::AnyNode, push: Place::AnyNode, list_images: Place::AnyNode, add_image: Place::AnyNode }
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

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
struct Named {
    /// Only the template of this name, with `:tag` or without.
    name: Option<String>,
}

/// Each tag of each template, with its settings.
#[utoipa::path(get, path = "/aenv/v1/images", params(Named), responses((status = 200, body = Vec<ImageInfo>)))]
async fn list_images(
    User(control): User,
    Query(Named { name }): Query<Named>,
) -> Result<Json<Vec<ImageInfo>>> {
    Ok(Json(control.local_images.list(name.as_deref()).await?))
}

/// Make a template of another, or of a snapshot without memory. Nothing is copied.
#[utoipa::path(post, path = "/aenv/v1/images", request_body = NewImage, responses((status = 200, body = ImageInfo)))]
async fn add_image(
    User(control): User,
    Body(new): Body<NewImage>,
) -> Result<(Audited, Json<ImageInfo>)> {
    let audited = Audited(format!("{} from {}", new.name, new.from));
    Ok((audited, Json(control.local_images.add(new).await?)))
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
