//! A client for QEMU's monitor protocol.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use aenv_types::random_bytes;
use rustix::net::{RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Interest};
use tokio::net::UnixStream;

use crate::CallError;
use crate::error::{CALL_LIMIT, within};

const MOST_LINE_BYTES: u64 = 1 << 20;

type Result<T, E = CallError> = std::result::Result<T, E>;
/// Says whether an event ends the work that a call began, and if so with what outcome.
type Ends = fn(&Value) -> Option<Result<(), String>>;

#[derive(Debug)]
pub(super) struct Api {
    stream: BufReader<UnixStream>,
    /// A line that a call which timed out had begun to read.
    line: Vec<u8>,
    last_id: u64,
}

impl Api {
    pub async fn connect(stream: UnixStream) -> Result<Self> {
        // A reply that was meant for an earlier server must match no call of ours.
        let last_id = u64::from_ne_bytes(random_bytes()) >> 12;
        let mut api = Self { stream: BufReader::new(stream), line: Vec::new(), last_id };
        api.call("qmp_capabilities", json!({})).await?;
        Ok(api)
    }

    pub async fn call(&mut self, name: &str, arguments: Value) -> Result<Value> {
        within(CALL_LIMIT, name, self.exchange(name, arguments, None)).await
    }

    /// Makes a call that only starts the work, and waits also for the event that `ends` it.
    pub async fn call_until(
        &mut self,
        name: &str,
        arguments: Value,
        limit: Duration,
        ends: Ends,
    ) -> Result<()> {
        within(limit, name, self.exchange(name, arguments, Some(ends))).await.map(drop)
    }

    /// Sends several calls and a descriptor at once, and waits for the last.
    pub async fn call_all(&mut self, calls: &[(&str, Value)], file: BorrowedFd<'_>) -> Result<()> {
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
                self.answer(name, id, None).await?;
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
        ends: Option<Ends>,
    ) -> Result<Value> {
        let request = self.request(name, &arguments);
        self.stream.write_all(request.as_bytes()).await?;
        self.answer(name, self.last_id, ends).await
    }

    async fn answer(&mut self, name: &str, id: u64, ends: Option<Ends>) -> Result<Value> {
        let (mut reply, mut ended) = (None, ends.is_none());
        loop {
            let mut message = self.read().await?;
            if message["id"] == id {
                if let Some(error) = message["error"]["desc"].as_str() {
                    return Err(CallError::refused(name, error));
                }
                reply = message.get_mut("return").map(Value::take);
            } else if let Some(end) = ends.and_then(|ends| ends(&message)) {
                end.map_err(|message| CallError::refused(name, &message))?;
                ended = true;
            }
            if let Some(reply) = reply.take_if(|_| ended) {
                return Ok(reply);
            }
        }
    }

    async fn read(&mut self) -> io::Result<Value> {
        let room = MOST_LINE_BYTES.saturating_sub(self.line.len() as u64);
        (&mut self.stream).take(room).read_until(b'\n', &mut self.line).await?;
        let line = std::mem::take(&mut self.line);
        if !line.ends_with(b"\n") {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        // The first line may be the rest of one that was meant for an earlier server.
        Ok(serde_json::from_slice(&line).unwrap_or_default())
    }
}

/// What a QEMU that has ended said of that, in events that nobody has read.
pub(crate) fn guest_asked_to_end(monitor: &OwnedFd) -> Option<bool> {
    let mut unread = Vec::with_capacity(256 << 10);
    let flags = RecvFlags::PEEK | RecvFlags::DONTWAIT;
    rustix::net::recv(monitor, rustix::buffer::spare_capacity(&mut unread), flags).ok()?;
    let mut events = unread.rsplit(|&byte| byte == b'\n').flat_map(serde_json::from_slice::<Value>);
    events.find(|event| event["event"] == "SHUTDOWN")?["data"]["guest"].as_bool()
}

fn send_with(socket: &UnixStream, bytes: &[u8], file: BorrowedFd<'_>) -> io::Result<usize> {
    let (files, mut space) = ([file], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    Ok(rustix::net::sendmsg(socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A client of a monitor that has said this, and then says nothing.
    fn told(text: String) -> Api {
        let (stream, mut monitor) = UnixStream::pair().unwrap();
        tokio::spawn(async move {
            let _ = monitor.write_all(text.as_bytes()).await;
            std::future::pending::<()>().await;
        });
        Api { stream: BufReader::new(stream), line: Vec::new(), last_id: 6 }
    }

    #[tokio::test]
    async fn what_was_meant_for_an_earlier_server_is_skipped() {
        let mut api =
            told("urn\": 1}\n{\"id\": 2, \"return\": 2}\n{\"id\": 7, \"return\": 3}\n".into());
        assert_eq!(api.call("stop", json!({})).await.unwrap(), 3);
    }

    #[tokio::test]
    async fn a_reply_is_bounded_in_size_and_in_time() {
        let endless = told("x".repeat(2 << 20)).call("stop", json!({})).await;
        assert!(matches!(endless, Err(CallError::Connection(_))));

        let wordy = json!({"id": 7, "error": {"desc": "\x1b[2J".repeat(9999)}});
        let refusal = told(format!("{wordy}\n")).call("stop", json!({})).await.unwrap_err();
        assert!(refusal.to_string().len() < 600 && !refusal.to_string().contains('\x1b'));

        let limit = Duration::from_millis(20);
        let silent = told("{}\n".into()).call_until("stop", json!({}), limit, |_| None).await;
        assert!(matches!(silent, Err(CallError::Timeout { .. })));
    }
}
