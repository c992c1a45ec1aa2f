//! Following a process in a guest, over envd's protocol.

use aenv_types::causes;
use aenv_types::connect::{self, Data, Decoder, Event, Message};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::{Request, header};
use serde_json::{Value, json};

use crate::guest::agent::failed;
use crate::guest::route::whole;
use crate::guest::{AgentError, Guest};

/// The agent sends far less in a frame, and a guest that has replaced it could claim any length.
const MOST_MESSAGE_BYTES: usize = 1 << 20;

type Result<T> = std::result::Result<T, AgentError>;

pub(super) struct Events<'a> {
    guest: &'a Guest,
    body: Incoming,
    unread: Decoder,
}

impl Guest {
    /// Returns once the process has started. It runs on if its events are dropped.
    pub(super) async fn events(
        &self,
        method: &str,
        call: Value,
        user: Option<&str>,
    ) -> Result<Events<'_>> {
        let call = call.to_string();
        let mut request = Request::post(format!("/process.Process/{method}"))
            .header(header::CONTENT_TYPE, connect::CONTENT_TYPE);
        if let Some(user) = user {
            let login = STANDARD.encode(format!("{user}:"));
            request = request.header(header::AUTHORIZATION, format!("Basic {login}"));
        }
        let frame = connect::frame(0, call.as_bytes());
        let request = request.body(whole(frame.into())).map_err(failed)?;
        let reply = tokio::select! {
            biased;
            end = self.stopped() => return Err(AgentError::Ended(end)),
            reply = self.route.send_to_agent(request) => reply.map_err(failed)?,
        };
        let mut events =
            Events { guest: self, body: reply.into_body(), unread: Decoder::default() };
        events.next().await?;
        Ok(events)
    }

    /// Runs envd's `process`, and says how it failed, if it did. Standard output is stream 0.
    pub async fn run_to_end(
        &self,
        process: Value,
        user: Option<&str>,
        on_output: impl FnMut(usize, &[u8]),
    ) -> Result<Option<String>> {
        let call = json!({"process": process, "stdin": false});
        self.events("Start", call, user).await?.until_end(on_output).await
    }
}

impl Events<'_> {
    pub async fn until_end(
        mut self,
        mut on_output: impl FnMut(usize, &[u8]),
    ) -> Result<Option<String>> {
        loop {
            let Event { data, end, .. } = self.next().await?;
            match data {
                Some(Data::Stdout(text)) => on_output(0, &STANDARD.decode(text).map_err(failed)?),
                Some(Data::Stderr(text)) => on_output(1, &STANDARD.decode(text).map_err(failed)?),
                _ => {}
            }
            let Some(end) = end else { continue };
            // Read to its end, the connection can be used again.
            let _ = tokio::time::timeout(super::READY_EVERY, self.next()).await;
            let error = end.error.unwrap_or_default();
            return Ok(match end.code {
                0 => None,
                code if error.starts_with("exit status") => Some(format!("exit code {code}")),
                _ => Some(printable(&error)),
            });
        }
    }

    async fn next(&mut self) -> Result<Event> {
        loop {
            if let Some((_, json)) = self.unread.pop(MOST_MESSAGE_BYTES).map_err(failed)? {
                let Message { event, error } = serde_json::from_slice(json).map_err(failed)?;
                return error
                    .map_or(Ok(event), |it| Err(AgentError::Failed(printable(&it.message))));
            }
            let frame = tokio::select! {
                biased;
                end = self.guest.stopped() => return Err(AgentError::Ended(end)),
                frame = self.body.frame() => frame,
            };
            let silent = || AgentError::Failed("it did not say how a command ended".into());
            let frame = frame.ok_or_else(silent)?.map_err(|e| AgentError::Failed(causes(&e)))?;
            self.unread.push(frame.data_ref().map_or(&[], |data| data));
        }
    }
}

pub(super) fn printable(text: &str) -> String {
    text.trim().chars().map(|c| if c.is_control() { ' ' } else { c }).take(1000).collect()
}
