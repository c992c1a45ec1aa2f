//! Calls to gVisor's kernel: one JSON request on a new connection, with descriptors, and one reply.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;

use crate::{CallError, jail};

pub(super) const SOCKET: &str = "control";
const MOST_REPLY_BYTES: usize = 64 << 10;

#[derive(Deserialize)]
struct Reply {
    success: bool,
    err: String,
}

/// Sends a short message on a socket that has nothing queued, and so takes it without a wait.
pub(super) fn send(socket: impl AsFd, bytes: &[u8], files: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
    let mut attached = SendAncillaryBuffer::new(&mut space);
    if !files.is_empty() {
        attached.push(SendAncillaryMessage::ScmRights(files));
    }
    let sent = sendmsg(socket, &[IoSlice::new(bytes)], &mut attached, SendFlags::NOSIGNAL)?;
    if sent == bytes.len() { Ok(()) } else { Err(io::ErrorKind::WriteZero.into()) }
}

pub(super) struct Connection(UnixStream);

impl Connection {
    pub async fn open(jail: &Path) -> io::Result<Self> {
        jail::connect(jail, SOCKET).await.map(Self)
    }

    /// The request is sent before this first waits, so a call that has been polled takes effect.
    pub async fn call(
        mut self,
        method: &str,
        argument: Value,
        files: &[BorrowedFd<'_>],
    ) -> Result<(), CallError> {
        send(&self.0, json!({"method": method, "arg": argument}).to_string().as_bytes(), files)?;
        let mut text = Vec::new();
        while text.len() < MOST_REPLY_BYTES && self.0.read_buf(&mut text).await? > 0 {
            if let Ok(Reply { success, err }) = serde_json::from_slice(&text) {
                return if success { Ok(()) } else { Err(CallError::refused(method, &err)) };
            }
        }
        Err(io::Error::from(io::ErrorKind::UnexpectedEof).into())
    }
}

pub(super) async fn call(
    jail: &Path,
    method: &str,
    argument: Value,
    files: &[BorrowedFd<'_>],
) -> Result<(), CallError> {
    Connection::open(jail).await?.call(method, argument, files).await
}
