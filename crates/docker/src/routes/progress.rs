//! The replies of pulls and builds, which have a line of JSON for each step.

use std::convert::Infallible;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use crate::error::Result;

#[derive(Clone)]
pub struct Progress(mpsc::UnboundedSender<Result<Value>>);

impl Progress {
    pub fn say(&self, line: Value) {
        let _ = self.0.send(Ok(line));
    }

    pub async fn abandoned(&self) {
        self.0.closed().await;
    }
}

/// Runs `work`. A failure before its first line is the reply's status, and a later one is the last line.
pub async fn report<F: Future<Output = Result<()>> + Send + 'static>(
    work: impl FnOnce(Progress) -> F,
) -> Result<Response> {
    let (sender, mut lines) = mpsc::unbounded_channel();
    let work = work(Progress(sender.clone()));
    tokio::spawn(async move { work.await.map_err(|error| sender.send(Err(error))) });
    let first = lines.recv().await.transpose()?;
    let lines =
        stream::iter(first.map(Ok)).chain(stream::poll_fn(move |context| lines.poll_recv(context)));
    let lines = lines.map(|line| {
        let failure =
            |message: String| json!({"error": message, "errorDetail": {"message": message}});
        Ok::<_, Infallible>(format!("{}\r\n", line.unwrap_or_else(|error| failure(error.message))))
    });
    Ok(([(header::CONTENT_TYPE, "application/json")], Body::from_stream(lines)).into_response())
}
