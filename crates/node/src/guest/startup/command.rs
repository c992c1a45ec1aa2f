//! Following a process in a guest, over envd's protocol.

use aenv_types::causes;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::{Buf, BytesMut};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::{Request, header};
use serde_json::{Value, json};

use crate::guest::agent::failed;
use crate::guest::route::whole;
use crate::guest::{AgentError, Guest};

/// Parsed, a message can take sixteen times its size.
const MOST_MESSAGE_BYTES: usize = 1 << 20;

type Result<T> = std::result::Result<T, AgentError>;

pub(super) struct Events<'a> {
    guest: &'a Guest,
    body: Incoming,
    unread: BytesMut,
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
        let length = u32::try_from(call.len()).map_err(failed)?.to_be_bytes();
        let mut request = Request::post(format!("/process.Process/{method}"))
            .header(header::CONTENT_TYPE, "application/connect+json");
        if let Some(user) = user {
            let login = STANDARD.encode(format!("{user}:"));
            request = request.header(header::AUTHORIZATION, format!("Basic {login}"));
        }
        let frame = [&[0][..], &length, call.as_bytes()].concat();
        let request = request.body(whole(frame.into())).map_err(failed)?;
        let reply = tokio::select! {
            biased;
            end = self.stopped() => return Err(AgentError::Ended(end)),
            reply = self.route.send_to_agent(request) => reply.map_err(failed)?,
        };
        let mut events = Events { guest: self, body: reply.into_body(), unread: BytesMut::new() };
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
            let event = self.next().await?;
            for (stream, name) in ["stdout", "stderr"].into_iter().enumerate() {
                if let Some(text) = event["data"][name].as_str() {
                    on_output(stream, &STANDARD.decode(text).map_err(failed)?);
                }
            }
            let Some(end) = event.get("end") else { continue };
            // Read to its end, the connection can be used again.
            let _ = tokio::time::timeout(super::READY_EVERY, self.next()).await;
            let error = end["error"].as_str().unwrap_or_default();
            return Ok(match end["exitCode"].as_i64().unwrap_or(0) {
                0 => None,
                code if error.starts_with("exit status") => Some(format!("exit code {code}")),
                _ => Some(printable(error)),
            });
        }
    }

    async fn next(&mut self) -> Result<Value> {
        loop {
            if let Some((&[_, a, b, c, d], rest)) = self.unread.split_first_chunk() {
                let length = u32::from_be_bytes([a, b, c, d]) as usize;
                if length > MOST_MESSAGE_BYTES {
                    return Err(AgentError::Failed("it sent a message that is too long".into()));
                }
                if let Some(message) = rest.get(..length) {
                    let message: Value = serde_json::from_slice(message).map_err(failed)?;
                    self.unread.advance(5 + length);
                    return match message["error"]["message"].as_str() {
                        Some(error) => Err(AgentError::Failed(printable(error))),
                        None => Ok(message.get("event").cloned().unwrap_or_default()),
                    };
                }
            }
            let frame = tokio::select! {
                biased;
                end = self.guest.stopped() => return Err(AgentError::Ended(end)),
                frame = self.body.frame() => frame,
            };
            let silent = || AgentError::Failed("it did not say how a command ended".into());
            let frame = frame.ok_or_else(silent)?.map_err(|e| AgentError::Failed(causes(&e)))?;
            self.unread.extend_from_slice(frame.data_ref().map_or(&[], |data| data));
        }
    }
}

pub(super) fn printable(text: &str) -> String {
    text.trim().chars().map(|c| if c.is_control() { ' ' } else { c }).take(1000).collect()
}
