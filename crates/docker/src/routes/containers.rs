//! The routes that change a container's state, or wait for a change.

use std::convert::Infallible;

use aenv_client::{ProcessHandle, Signal};
use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use serde_json::{Map, Value, json};

use super::{Named, Shared};
use crate::container::Phase;
use crate::error::{Error, Result};
use crate::options::{Query, read_json, refuse_fields};
use crate::spec::{self, Request, Spec};

const DONE: StatusCode = StatusCode::NO_CONTENT;

fn done_if(has_changed: bool) -> StatusCode {
    if has_changed { DONE } else { StatusCode::NOT_MODIFIED }
}

pub async fn create(
    State(engine): Shared,
    mut query: Query,
    body: Bytes,
) -> Result<(StatusCode, Json<Value>)> {
    let (name, request) = (query.text("name"), read_json::<Request>(&body)?);
    query.check_platform()?;
    query.refuse_rest(&[])?;
    let image = engine.images.find(&request.config.image).await?;
    let (name, spec) =
        (name.as_deref().map(|it| it.trim_start_matches('/')), Spec::new(request, &image)?);
    let (id, warnings) = engine.containers.create(name, spec, &image).await?;
    Ok((StatusCode::CREATED, Json(json!({"Id": id, "Warnings": warnings}))))
}

pub async fn start(Named(container): Named, query: Query, body: Bytes) -> Result<StatusCode> {
    query.refuse_rest(&[])?;
    refuse_fields(&read_json::<Map<_, _>>(&body)?, |_, _| false)?;
    container.start().await.map(done_if)
}

pub async fn stop(Named(container): Named, mut query: Query) -> Result<StatusCode> {
    let (signal, seconds) = (query.text("signal"), query.number("t")?);
    query.refuse_rest(&[])?;
    // A client that gives up on the reply still wants the container stopped.
    let stopped = tokio::spawn(async move { container.stop(signal.as_deref(), seconds).await });
    stopped.await.map_err(Error::fault)?.map(done_if)
}

pub async fn restart(Named(container): Named, mut query: Query) -> Result<StatusCode> {
    let (signal, seconds) = (query.text("signal"), query.number("t")?);
    query.refuse_rest(&[])?;
    container.restart(signal, seconds).await.map(|()| DONE)
}

pub async fn kill(Named(container): Named, mut query: Query) -> Result<StatusCode> {
    let signal = query.text("signal").map_or(Ok(Signal::KILL), |it| spec::signal(&it))?;
    query.refuse_rest(&[])?;
    container.signal(signal).await.map(|()| DONE)
}

pub async fn pause(Named(container): Named) -> Result<StatusCode> {
    container.pause().await.map(|()| DONE)
}

pub async fn unpause(Named(container): Named) -> Result<StatusCode> {
    container.unpause().await.map(|()| DONE)
}

pub async fn remove(Named(container): Named, mut query: Query) -> Result<StatusCode> {
    let force = query.flag("force");
    query.refuse_rest(&["v"])?;
    container.remove(force).await.map(|()| DONE)
}

/// The head of the reply goes at once, because `docker run` starts the container only then.
pub async fn wait(Named(container): Named, mut query: Query) -> Result<Response> {
    let (condition, before) = (query.text("condition"), container.state());
    query.refuse_rest(&[])?;
    let (may_be_past, needs_removal) = match condition.as_deref() {
        None | Some("not-running") => (true, false),
        Some("next-exit") => (false, false),
        Some("removed") => (false, true),
        Some(other) => return Err(Error::invalid(format!("invalid condition: {other}"))),
    };
    let is_over = may_be_past && before.phase != Phase::Running;
    if let Some(fault) = before.fault.filter(|_| is_over) {
        return Err(Error::fault(fault));
    }
    let outcome = async move {
        let state = container
            .until(|it| is_over || (!needs_removal && it.finished_at != before.finished_at))
            .await;
        // Clients read an `Error` beside no code as the code 0, and report what is not JSON as a failure.
        Ok::<_, Infallible>(
            state.fault.unwrap_or_else(|| json!({"StatusCode": state.exit_code}).to_string())
                + "\n",
        )
    };
    Ok((
        [(header::CONTENT_TYPE, "application/json")],
        Body::from_stream(futures_util::stream::once(outcome)),
    )
        .into_response())
}

pub async fn resize(Named(container): Named, query: Query) -> Result<()> {
    resize_process(&container.sandbox.process(container.check_running()?), query).await
}

pub async fn resize_process(process: &ProcessHandle, mut query: Query) -> Result<()> {
    let size = [query.number("h")?.unwrap_or(0), query.number("w")?.unwrap_or(0)];
    query.refuse_rest(&[])?;
    Ok(process.resize(spec::terminal(size)).await?)
}
