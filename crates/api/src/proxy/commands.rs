//! The host's own checks of a request about a command or a session.
//!
//! Root in a guest can make its agent refuse anything. So the host refuses the caller's mistakes
//! itself, and what the agent then refuses is as a rule the fault of what ran in the sandbox.

use aenv_control::Denial;
use aenv_types::Blame;
use aenv_types::commands::{COMMANDS_PATH, Job, SESSIONS_PATH, Shell, check_name};
use aenv_types::sandbox::Sandbox;
use axum::body::{Body, HttpBody};
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method, StatusCode, header};
use bytes::Bytes;
use serde::de::DeserializeOwned;

use super::failure::Failure;
use super::record::{MOST_REPLY_BYTES, starts_command};
use crate::state::Api;

const MOST_BODY_BYTES: usize = 8 << 20;

fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, String> {
    serde_json::from_slice(body).map_err(|error| format!("invalid request: {error}"))
}

/// Checks the request, and gives a copy of its body if that starts a command or a session.
pub(super) async fn read(head: &Parts, body: &mut Body) -> Result<Bytes, Failure> {
    let path = head.uri.path();
    let (key, session) = (path.strip_prefix(COMMANDS_PATH), path.strip_prefix(SESSIONS_PATH));
    key.or(session).map_or(Ok(()), check_name).map_err(Failure::invalid)?;
    if !(starts_command(head) || session.is_some() && head.method == Method::PUT) {
        return Ok(Bytes::new());
    }
    let read =
        axum::body::to_bytes(std::mem::take(body), MOST_BODY_BYTES).await.map_err(|error| {
            // The text of a command is as a rule a model's.
            let is_too_long = std::error::Error::source(&error)
                .is_some_and(|it| it.is::<http_body_util::LengthLimitError>());
            let failure = Failure::invalid(format!("cannot read the command: {error}"));
            failure.blame(if is_too_long { Blame::Agent } else { Blame::Caller })
        })?;
    let checked = match (key, session) {
        (Some(_), _) => parse(&read).and_then(|job: Job| job.check()),
        (_, Some(_)) => parse(&read).and_then(|shell: Shell| shell.check()),
        _ => Ok(()),
    };
    *body = read.clone().into();
    checked.map(|()| read).map_err(Failure::invalid)
}

/// Refuses a reply that could exhaust the memory of a client that reads it whole.
pub(super) fn check_reply(headers: &mut HeaderMap, body: &impl HttpBody) -> Result<(), Failure> {
    headers.remove(header::CONTENT_ENCODING);
    match body.size_hint().exact() {
        Some(length) if length <= MOST_REPLY_BYTES as u64 => Ok(()),
        _ => Err(Failure::bad_gateway("the guest's agent answered at too great a length")),
    }
}

/// What is remembered of a request until the agent has answered it.
pub(super) struct Asked {
    /// Empty for a session.
    key: String,
    starts: bool,
}

impl Asked {
    /// `None` for a request that is about neither a command nor a session.
    pub fn of(head: &Parts) -> Option<Self> {
        let path = head.uri.path();
        let key =
            path.strip_prefix(COMMANDS_PATH).or(path.strip_prefix(SESSIONS_PATH).and(Some("")))?;
        Some(Self { key: key.to_owned(), starts: head.method == Method::PUT })
    }

    /// Whose fault it is that the agent has refused the request with `status`.
    pub async fn blame(
        self,
        api: &Api,
        sandbox: &Sandbox,
        status: StatusCode,
    ) -> Result<Blame, Failure> {
        let denial = match (status, self.starts) {
            _ if self.key.is_empty() => Denial::Other,
            (StatusCode::CONFLICT, true) => Denial::KeyTaken,
            (StatusCode::NOT_FOUND, false) => Denial::KeyUnknown,
            _ => Denial::Other,
        };
        Ok(api.control.sandboxes.blame_for(sandbox, &self.key, denial).await?)
    }
}
