//! A client for Firecracker's HTTP API.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::client::conn::http1::{self, SendRequest};
use hyper::{Method, Request};
use hyper_util::rt::TokioIo;
use serde_json::Value;

use super::command::SOCKET;
use crate::error::{CALL_LIMIT, within};
use crate::jail::with_short_path;
use crate::{CallError, Process};

/// Firecracker logs this once its socket is listening.
const LISTENING: &str = "API server started";
const MOST_REPLY_BYTES: usize = 1 << 20;

#[derive(Debug)]
pub(super) struct Api(SendRequest<Full<Bytes>>);

impl Api {
    pub async fn connect(process: &Process) -> Result<Self, CallError> {
        within(CALL_LIMIT, "connect", async {
            process.console().shows(LISTENING).await;
            let stream = with_short_path(&process.jail.root, SOCKET, |path| {
                std::os::unix::net::UnixStream::connect(path)
            })?;
            stream.set_nonblocking(true)?;
            let stream = TokioIo::new(tokio::net::UnixStream::from_std(stream)?);
            let (sender, connection) = http1::handshake(stream).await.map_err(io::Error::other)?;
            tokio::spawn(connection);
            Ok(Self(sender))
        })
        .await
    }

    pub async fn put(&mut self, path: &str, body: Value) -> Result<(), CallError> {
        self.call(Method::PUT, path, body, CALL_LIMIT).await
    }

    pub async fn call(
        &mut self,
        method: Method,
        path: &str,
        body: Value,
        limit: Duration,
    ) -> Result<(), CallError> {
        within(limit, path, async {
            let request = Request::builder().method(method).uri(path);
            let request = request.body(body.to_string().into()).map_err(io::Error::other)?;
            self.0.ready().await.map_err(io::Error::other)?;
            let (head, body) =
                self.0.send_request(request).await.map_err(io::Error::other)?.into_parts();
            let body = Limited::new(body, MOST_REPLY_BYTES).collect().await;
            let body = body.map_err(io::Error::other)?.to_bytes();
            if head.status.is_success() {
                return Ok(());
            }
            let fault: Value = serde_json::from_slice(&body).unwrap_or_default();
            let message = fault["fault_message"].as_str().unwrap_or(head.status.as_str());
            Err(CallError::Refused { call: path.to_owned(), message: message.to_owned() })
        })
        .await
    }
}
