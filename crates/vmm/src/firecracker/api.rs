//! A client for Firecracker's HTTP API.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::client::conn::http1::{self, SendRequest};
use hyper::{Method, Request};
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::net::UnixStream;

use super::command::SOCKET;
use crate::error::{CALL_LIMIT, within};
use crate::jail::connect;
use crate::{CallError, Process};

/// Firecracker logs this once its socket is listening.
const LISTENING: &str = "API server started";
const MOST_REPLY_BYTES: usize = 1 << 20;

#[derive(Debug)]
pub(super) struct Api(SendRequest<Full<Bytes>>);

impl Api {
    /// Connects to a Firecracker that has just been started, once it listens.
    pub async fn connect(process: &Process) -> Result<Self, CallError> {
        within(CALL_LIMIT, "connect", async {
            process.console().shows(LISTENING).await;
            // Once its guest has run, the name in its root could lead anywhere.
            let jail = &process.jail;
            std::fs::hard_link(jail.root.join(SOCKET), jail.dir.join(SOCKET))?;
            Self::reconnect(process).await
        })
        .await
    }

    pub async fn reconnect(process: &Process) -> Result<Self, CallError> {
        Self::over(connect(&process.jail.dir, SOCKET).await?).await
    }

    async fn over(stream: UnixStream) -> Result<Self, CallError> {
        let handshake = http1::handshake(TokioIo::new(stream));
        let (sender, connection) = handshake.await.map_err(io::Error::other)?;
        tokio::spawn(connection);
        Ok(Self(sender))
    }

    pub async fn put(&mut self, path: &str, body: Value) -> Result<(), CallError> {
        self.call(Method::PUT, path, body, CALL_LIMIT).await.map(drop)
    }

    /// Sends a request and waits up to `limit` for its reply. A null `body` is not sent.
    pub async fn call(
        &mut self,
        method: Method,
        path: &str,
        body: Value,
        limit: Duration,
    ) -> Result<Value, CallError> {
        within(limit, path, async { self.send(method, path, body).await?.await }).await
    }

    /// Sends a request, and returns its reply to be awaited later.
    pub async fn send(
        &mut self,
        method: Method,
        path: &str,
        body: Value,
    ) -> Result<impl Future<Output = Result<Value, CallError>> + use<>, CallError> {
        let request = Request::builder().method(method).uri(path);
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let request = request.body(body.into()).map_err(io::Error::other)?;
        self.0.ready().await.map_err(io::Error::other)?;
        let (response, path) = (self.0.send_request(request), path.to_owned());
        Ok(async move {
            let (head, body) = response.await.map_err(io::Error::other)?.into_parts();
            let body = Limited::new(body, MOST_REPLY_BYTES).collect().await;
            let body = body.map_err(io::Error::other)?.to_bytes();
            let reply: Value = serde_json::from_slice(&body).unwrap_or_default();
            if head.status.is_success() {
                return Ok(reply);
            }
            let message = reply["fault_message"].as_str().unwrap_or(head.status.as_str());
            Err(CallError::refused(&path, message))
        })
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    async fn answered(reply: String, limit: Duration) -> CallError {
        let (stream, mut vmm) = UnixStream::pair().unwrap();
        tokio::spawn(async move {
            vmm.read_u8().await.unwrap();
            let _ = vmm.write_all(reply.as_bytes()).await;
            std::future::pending::<()>().await;
        });
        let mut api = Api::over(stream).await.unwrap();
        api.call(Method::GET, "/", Value::Null, limit).await.unwrap_err()
    }

    #[tokio::test]
    async fn a_reply_is_bounded_in_size_and_in_time() {
        let flood = "x".repeat(2 * MOST_REPLY_BYTES);
        for start in ["HTTP/1.1 200 OK\r\n\r\n", "HTTP/1.1 200 OK\r\nName: "] {
            let error = answered(format!("{start}{flood}"), CALL_LIMIT).await;
            assert!(matches!(error, CallError::Connection(_)), "{error}");
        }
        let stalled = answered("HTTP/1.1 200 OK\r\n\r\n".into(), Duration::from_millis(20)).await;
        assert!(matches!(stalled, CallError::Timeout { .. }));
    }
}
