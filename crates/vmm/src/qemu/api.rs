//! A client for QEMU's monitor protocol.

use std::io;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use crate::CallError;
use crate::error::{CALL_LIMIT, within};

const MOST_LINE_BYTES: u64 = 1 << 20;

#[derive(Debug)]
pub(super) struct Api {
    stream: BufReader<UnixStream>,
    /// A line that a call which timed out had begun to read.
    line: Vec<u8>,
    last_id: u64,
}

impl Api {
    pub async fn connect(stream: UnixStream) -> Result<Self, CallError> {
        let mut api = Self { stream: BufReader::new(stream), line: Vec::new(), last_id: 0 };
        api.call("qmp_capabilities", json!({})).await?;
        Ok(api)
    }

    pub async fn call(&mut self, name: &str, arguments: Value) -> Result<Value, CallError> {
        within(CALL_LIMIT, name, self.exchange(name, arguments, |_| Some(Ok(())), true)).await
    }

    /// Makes a call that only starts the work, and waits also for the event that `ends` it.
    pub async fn call_until(
        &mut self,
        name: &str,
        arguments: Value,
        limit: Duration,
        ends: impl Fn(&Value) -> Option<Result<(), String>> + Send,
    ) -> Result<(), CallError> {
        within(limit, name, self.exchange(name, arguments, ends, false)).await.map(drop)
    }

    async fn exchange(
        &mut self,
        name: &str,
        arguments: Value,
        ends: impl Fn(&Value) -> Option<Result<(), String>>,
        mut ended: bool,
    ) -> Result<Value, CallError> {
        let refused = |message| CallError::Refused { call: name.to_owned(), message };
        self.last_id += 1;
        let request = json!({"execute": name, "arguments": arguments, "id": self.last_id});
        self.stream.write_all(request.to_string().as_bytes()).await?;
        let mut reply = None;
        loop {
            let mut message = self.read().await?;
            if message["id"] == self.last_id {
                if let Some(error) = message["error"]["desc"].as_str() {
                    return Err(refused(error.to_owned()));
                }
                reply = message.get_mut("return").map(Value::take);
            } else if let Some(end) = ends(&message) {
                end.map_err(refused)?;
                ended = true;
            }
            if let Some(reply) = reply.take_if(|_| ended) {
                return Ok(reply);
            }
        }
    }

    async fn read(&mut self) -> io::Result<Value> {
        (&mut self.stream).take(MOST_LINE_BYTES).read_until(b'\n', &mut self.line).await?;
        let line = std::mem::take(&mut self.line);
        if !line.ends_with(b"\n") {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(serde_json::from_slice(&line)?)
    }
}
