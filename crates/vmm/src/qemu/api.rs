//! A client for QEMU's monitor protocol.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Interest};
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

    /// Sends several calls and a descriptor at once, and waits for the last.
    pub async fn call_all(
        &mut self,
        calls: &[(&str, Value)],
        file: BorrowedFd<'_>,
    ) -> Result<(), CallError> {
        let first_id = self.last_id + 1;
        let text: String =
            calls.iter().map(|(name, arguments)| self.request(name, arguments)).collect();
        let exchange = async {
            let socket = self.stream.get_mut();
            let sent = socket
                .async_io(Interest::WRITABLE, || send_with(&*socket, text.as_bytes(), file))
                .await?;
            socket.write_all(&text.as_bytes()[sent..]).await?;
            for ((name, _), id) in calls.iter().zip(first_id..) {
                self.answer(name, id, |_| None, true).await?;
            }
            Ok(())
        };
        within(CALL_LIMIT, calls.last().map_or("", |call| call.0), exchange).await
    }

    fn request(&mut self, name: &str, arguments: &Value) -> String {
        self.last_id += 1;
        json!({"execute": name, "arguments": arguments, "id": self.last_id}).to_string()
    }

    async fn exchange(
        &mut self,
        name: &str,
        arguments: Value,
        ends: impl Fn(&Value) -> Option<Result<(), String>>,
        ended: bool,
    ) -> Result<Value, CallError> {
        let request = self.request(name, &arguments);
        self.stream.write_all(request.as_bytes()).await?;
        self.answer(name, self.last_id, ends, ended).await
    }

    async fn answer(
        &mut self,
        name: &str,
        id: u64,
        ends: impl Fn(&Value) -> Option<Result<(), String>>,
        mut ended: bool,
    ) -> Result<Value, CallError> {
        let refused = |message| CallError::Refused { call: name.to_owned(), message };
        let mut reply = None;
        loop {
            let mut message = self.read().await?;
            if message["id"] == id {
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

fn send_with(socket: &UnixStream, bytes: &[u8], file: BorrowedFd<'_>) -> io::Result<usize> {
    let (files, mut space) = ([file], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    Ok(rustix::net::sendmsg(socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL)?)
}
