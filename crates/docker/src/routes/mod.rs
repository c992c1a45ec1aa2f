//! The routes, and those about the engine itself.

mod archive;
mod build;
mod containers;
mod describe;
mod exec;
mod images;
mod logs;
mod progress;

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, FromRequestParts, Path, Request, State};
use axum::http::request::Parts;
use axum::http::{Method, StatusCode, Uri};
use axum::response::IntoResponse;
use axum::routing::{delete, get, post};
use axum::{Json, Router};
use serde_json::{Value, json};

pub use self::exec::Execs;
use crate::Engine;
use crate::container::{Container, Phase};
use crate::error::{Error, Result};

const API_VERSION: &str = "1.44";
const MOST_JSON_BYTES: usize = 8 << 20;

type Shared = State<Arc<Engine>>;

/// The container that a route's path names.
struct Named(Arc<Container>);

impl FromRequestParts<Arc<Engine>> for Named {
    type Rejection = Error;

    async fn from_request_parts(head: &mut Parts, engine: &Arc<Engine>) -> Result<Self> {
        let Path(text) =
            Path::<String>::from_request_parts(head, engine).await.map_err(Error::invalid)?;
        engine.containers.find(&text).await.map(Self)
    }
}

pub fn router(engine: Arc<Engine>) -> Router {
    Router::new()
        .route("/_ping", get(ping))
        .route("/version", get(version))
        .route("/info", get(info))
        .route("/containers/create", post(containers::create))
        .route("/containers/json", get(describe::list))
        .route("/containers/{id}", delete(containers::remove))
        .route("/containers/{id}/json", get(describe::inspect))
        .route("/containers/{id}/start", post(containers::start))
        .route("/containers/{id}/stop", post(containers::stop))
        .route("/containers/{id}/restart", post(containers::restart))
        .route("/containers/{id}/kill", post(containers::kill))
        .route("/containers/{id}/pause", post(containers::pause))
        .route("/containers/{id}/unpause", post(containers::unpause))
        .route("/containers/{id}/wait", post(containers::wait))
        .route("/containers/{id}/resize", post(containers::resize))
        .route("/containers/{id}/logs", get(logs::logs))
        .route("/containers/{id}/attach", post(logs::attach))
        .route("/containers/{id}/archive", get(archive::read).put(archive::write))
        .route("/containers/{id}/exec", post(exec::create))
        .route("/exec/{id}/start", post(exec::start))
        .route("/exec/{id}/resize", post(exec::resize))
        .route("/exec/{id}/json", get(exec::inspect))
        .route("/images/json", get(images::list))
        .route("/images/create", post(images::pull))
        // An image's name has slashes, so what follows it is part of the same parameter.
        .route("/images/{*name}", get(images::inspect).post(images::tag).delete(images::remove))
        .route("/commit", post(images::commit))
        .route("/build", post(build::build))
        .fallback(unknown)
        .method_not_allowed_fallback(unknown)
        .layer(DefaultBodyLimit::max(MOST_JSON_BYTES))
        .with_state(engine)
}

/// Takes the version, such as `/v1.44`, off the start of a request's path.
pub fn unversioned<B>(mut request: Request<B>) -> Request<B> {
    let target = request.uri().path_and_query().map_or("", |it| it.as_str());
    let rest =
        target.strip_prefix("/v1.").map(|it| it.trim_start_matches(|c: char| c.is_ascii_digit()));
    if let Some(uri) = rest.and_then(|rest| rest.parse().ok()) {
        *request.uri_mut() = uri;
    }
    request
}

async fn unknown(method: Method, uri: Uri) -> Error {
    Error {
        status: StatusCode::NOT_IMPLEMENTED,
        ..Error::unsupported(format!("{method} {}", uri.path()))
    }
}

async fn ping() -> impl IntoResponse {
    ([("api-version", API_VERSION), ("ostype", "linux"), ("builder-version", "1")], "OK")
}

async fn version(State(engine): Shared) -> Result<Json<Value>> {
    Ok(Json(json!({
        "Platform": {"Name": "aenv"},
        "Version": engine.images.client.info().await?.version,
        "ApiVersion": API_VERSION,
        "MinAPIVersion": "1.24",
        "Os": "linux",
        "Arch": "amd64",
    })))
}

async fn info(State(engine): Shared) -> Result<Json<Value>> {
    let (server, containers) =
        (engine.images.client.info().await?, engine.containers.list().await?);
    let running = containers.iter().filter(|it| it.state().phase == Phase::Running).count();
    Ok(Json(json!({
        "Name": engine.containers.run,
        "ServerVersion": server.version,
        "OperatingSystem": "aenv",
        "OSType": "linux",
        "Architecture": "x86_64",
        "Containers": containers.len(),
        "ContainersRunning": running,
        "ContainersStopped": containers.len() - running,
        "Images": engine.images.list(None).await?.len(),
        "IndexServerAddress": "https://index.docker.io/v1/",
    })))
}
