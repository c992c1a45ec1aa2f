//! Calls to a guest's agent. The guest may have run anything, so every reply is bounded.

use std::fs::File;
use std::io::{self, Seek};

use aenv_node::{AgentError, Guest, Route};
use aenv_store::Scratch;
use aenv_types::build::guest::{Call, PATH};
use aenv_types::copy::Dropped;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use http_body_util::{BodyExt, Limited, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::{Request, StatusCode};
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio_util::io::ReaderStream;

use super::error::Result;
use super::{ArchiveError, StepError};

const MOST_REPLY_BYTES: usize = 1 << 20;
const CHUNK_BYTES: usize = 256 << 10;

/// A tar of files on its way into a guest.
#[derive(Debug)]
pub(crate) enum Bundle {
    /// Secrets are sent this way, so that they never touch the host's disk.
    InMemory(Vec<u8>),
    Spooled(File),
    /// The contents of an archive, which replace whatever is in their way.
    Unpacked(File),
}

fn failed(error: &dyn std::error::Error) -> StepError {
    AgentError::Failed(aenv_types::causes(error)).into()
}

async fn send(route: &Route, call: &Call, bundle: Option<Bundle>) -> Result<Incoming> {
    let mut start = format!("{}\n", json!(call)).into_bytes();
    let rest = match bundle {
        Some(Bundle::Spooled(file) | Bundle::Unpacked(file)) => {
            Some(ReaderStream::with_capacity(tokio::fs::File::from(file), CHUNK_BYTES))
        }
        Some(Bundle::InMemory(bytes)) => {
            start.extend(bytes);
            None
        }
        None => None,
    };
    let chunks = stream::iter([Ok(Bytes::from(start))]).chain(stream::iter(rest).flatten());
    let body = StreamBody::new(chunks.map_ok(Frame::data).err_into()).boxed_unsync();
    let request = Request::post(PATH).body(body).map_err(|error| failed(&error))?;
    let reply = route.send_to_agent(request).await.map_err(|error| failed(&error))?;
    let (head, body) = reply.into_parts();
    if head.status.is_success() {
        return Ok(body);
    }
    let fault = read_json(body).await?;
    let message = fault["message"].as_str().unwrap_or_default().chars();
    let message = message.filter(|c| !c.is_control()).take(2000).collect();
    Err(match (head.status, call) {
        (StatusCode::UNAUTHORIZED, _) => StepError::UnknownUser(message),
        (StatusCode::NOT_FOUND, Call::Export(_)) => StepError::Missing(message),
        (StatusCode::CONFLICT, Call::Import(_)) => StepError::BelowLink(message),
        _ => StepError::Refused(message),
    })
}

async fn read_json(body: Incoming) -> Result<Value> {
    let body = Limited::new(body, MOST_REPLY_BYTES).collect().await.map_err(|e| failed(&*e))?;
    serde_json::from_slice(&body.to_bytes()).map_err(|error| failed(&error))
}

/// Runs `work` until the guest stops, because a dead guest closes no connection.
pub(super) async fn while_alive<T>(
    guest: &Guest,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let began = aenv_types::now();
    let result = tokio::select! {
        biased;
        end = guest.stopped() => Err(AgentError::Ended(end).into()),
        result = work => result,
    };
    match result {
        Err(StepError::Agent(error)) => Err(guest.judge(error, began).await.into()),
        result => result,
    }
}

pub(super) async fn call(guest: &Guest, call: Call, bundle: Option<Bundle>) -> Result<Value> {
    while_alive(guest, async { read_json(send(guest.route(), &call, bundle).await?).await }).await
}

/// Writes the bundle at `path` in a running sandbox, and returns what the copy lacks.
pub(crate) async fn import(route: &Route, path: &str, bundle: Bundle) -> Result<Vec<Dropped>> {
    let call = Call::Import(path.to_owned());
    let reply = tokio::select! {
        biased;
        end = route.ended() => return Err(AgentError::Ended(end).into()),
        reply = async { read_json(send(route, &call, Some(bundle)).await?).await } => reply?,
    };
    // The agent in a snapshot of an older release answers null.
    let dropped: Option<_> = serde_json::from_value(reply).map_err(|error| failed(&error))?;
    Ok(dropped.unwrap_or_default())
}

/// Spools the bundle that `call` answers with, unread, and subtracts its size from `room`.
pub(crate) async fn fetch(
    guest: &Guest,
    call: Call,
    room: &mut u64,
    scratch: &Scratch,
) -> Result<Bundle> {
    let spool = |error: io::Error| StepError::from(ArchiveError::Spool(error));
    while_alive(guest, async {
        let mut body = send(guest.route(), &call, None).await?;
        let mut file = tokio::fs::File::from(scratch.file().map_err(spool)?.file);
        while let Some(frame) = body.frame().await {
            let bytes = frame.map_err(|error| failed(&error))?.into_data().unwrap_or_default();
            *room = room.checked_sub(bytes.len() as u64).ok_or(ArchiveError::TooLarge)?;
            scratch.reserve.check(&file).map_err(spool)?;
            file.write_all(&bytes).await.map_err(spool)?;
        }
        file.flush().await.map_err(spool)?;
        let mut file = file.into_std().await;
        file.rewind().map_err(spool)?;
        Ok(Bundle::Spooled(file))
    })
    .await
}
