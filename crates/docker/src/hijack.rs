//! The streams of `attach` and `exec`, for which a client takes its connection over from HTTP.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_client::{ProcessHandle, StatusCode};
use aenv_types::Blame;
use axum::body::Body;
use axum::http::header;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::mpsc;

use crate::container::Container;
use crate::detach::DetachKeys;
use crate::error::{Error, RETRY_AFTER, Result, patiently};

const INPUT_BYTES: usize = 256 << 10;
/// How long a client gets to read the reply's head, and to close its end.
const GRACE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Channel {
    Stdout = 1,
    Stderr = 2,
    /// Docker's own client reports this as the daemon's error.
    Failure = 3,
}

/// Where a process's output goes. Without a terminal, each piece is a frame that names its channel.
#[derive(Clone, Debug)]
pub struct Output {
    pub sender: mpsc::Sender<Bytes>,
    is_raw: bool,
    /// Whether the client wants standard output, and standard error.
    wanted: [bool; 2],
}

pub struct Outgoing {
    receiver: mpsc::Receiver<Bytes>,
    is_raw: bool,
}

pub struct Input {
    pub container: Arc<Container>,
    /// It may have to wait for the container's start.
    pub process: BoxFuture<'static, ProcessHandle>,
    /// Only a terminal has them.
    pub detach_keys: Option<DetachKeys>,
    /// Whether the end of this client's input is the end of the process's.
    pub closes: bool,
}

impl Output {
    pub fn new(is_raw: bool, wanted: [bool; 2]) -> (Self, Outgoing) {
        let (sender, receiver) = mpsc::channel(4);
        (Self { sender, is_raw, wanted }, Outgoing { receiver, is_raw })
    }

    pub fn wants(&self, channel: Channel) -> bool {
        self.wanted.get(channel as usize - 1) != Some(&false)
    }

    /// It does nothing if the client has left.
    pub async fn send(&self, channel: Channel, bytes: &[u8]) {
        let length = u32::try_from(bytes.len()).unwrap_or(u32::MAX).to_be_bytes();
        let head = [[channel as u8, 0, 0, 0], length];
        let head = if self.is_raw { &[] } else { head.as_flattened() };
        if self.wants(channel) && !bytes.is_empty() {
            let _ = self.sender.send([head, bytes].concat().into()).await;
        }
    }

    pub async fn fail(&self, error: &Error) {
        self.send(Channel::Failure, format!("{error}\n").as_bytes()).await;
    }
}

impl Outgoing {
    fn kind(&self) -> [(header::HeaderName, &'static str); 1] {
        let (raw, framed) =
            ("application/vnd.docker.raw-stream", "application/vnd.docker.multiplexed-stream");
        [(header::CONTENT_TYPE, if self.is_raw { raw } else { framed })]
    }

    pub fn into_body(mut self) -> Response {
        let kind = self.kind();
        let pieces = futures_util::stream::poll_fn(move |context| {
            self.receiver.poll_recv(context).map(|piece| piece.map(Ok::<_, Infallible>))
        });
        (kind, Body::from_stream(pieces)).into_response()
    }

    pub fn hijack(self, upgrade: OnUpgrade, input: Option<Input>) -> Response {
        let kind = self.kind();
        tokio::spawn(async move {
            let taken = upgrade.await.ok()?.downcast::<TokioIo<UnixStream>>().ok()?;
            self.carry(taken.io.into_inner(), taken.read_buf, input).await.ok()
        });
        let switch = [(header::CONNECTION, "Upgrade"), (header::UPGRADE, "tcp")];
        (StatusCode::SWITCHING_PROTOCOLS, kind, switch).into_response()
    }

    async fn carry(
        mut self,
        mut stream: UnixStream,
        early: Bytes,
        input: Option<Input>,
    ) -> std::io::Result<()> {
        // docker-py reads the reply's head through a buffer, and loses any output that came with it.
        let began = Instant::now();
        while has_unread(&stream) && began.elapsed() < GRACE {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        let (reader, mut writer) = stream.split();
        let mut reader = (&early[..]).chain(reader);
        let output = async {
            while let Some(piece) = self.receiver.recv().await {
                writer.write_all(&piece).await?;
            }
            writer.shutdown().await
        };
        let feed = async {
            if let Some(input) = input {
                let container = Arc::clone(&input.container);
                match input.feed(&mut reader).await {
                    Ok(Fed::Detached) => return,
                    Ok(Fed::All) => {}
                    Err(error) => {
                        let lost = Error::fault(format!("input was lost: {error}"));
                        return container.spoil(&lost).await;
                    }
                }
            }
            let _ = tokio::io::copy(&mut reader, &mut tokio::io::sink()).await;
            std::future::pending().await
        };
        tokio::select! {
            written = output => written?,
            () = feed => return Ok(()),
        }
        // A close with input unread would reach the client as a reset.
        let _ =
            tokio::time::timeout(GRACE, tokio::io::copy(&mut reader, &mut tokio::io::sink())).await;
        Ok(())
    }
}

/// Takes what a hijack needs from a request that asks for one.
pub fn upgrade(head: &mut Parts) -> Option<OnUpgrade> {
    head.extensions.remove()
}

/// Whether the other end has yet to read something that was sent to it.
fn has_unread(stream: &UnixStream) -> bool {
    let mut bytes: libc::c_int = 0;
    // SAFETY: the request writes one `int`. Where sockets do not take it, it fails and writes nothing.
    unsafe { libc::ioctl(std::os::fd::AsRawFd::as_raw_fd(stream), libc::TIOCOUTQ, &raw mut bytes) };
    bytes > 0
}

enum Fed {
    All,
    Detached,
}

impl Input {
    async fn feed(mut self, reader: &mut (impl AsyncRead + Unpin)) -> Result<Fed> {
        let (process, mut buffer) = (self.process.await, vec![0; INPUT_BYTES]);
        loop {
            let count = reader.read(&mut buffer).await.unwrap_or(0);
            let typed = self.detach_keys.as_mut().map(|keys| keys.filter(&buffer[..count]));
            let send = || async {
                match &typed {
                    Some((bytes, _)) if !bytes.is_empty() => process.pty_input(bytes).await,
                    None if count > 0 => process.input(&buffer[..count]).await,
                    None if self.closes => process.close_stdin().await,
                    _ => Ok(()),
                }
            };
            while let Err(error) = patiently(send).await {
                match (error.error_code(), error.refusal().map(|it| (it.status, it.fault))) {
                    // The process has ended or closed its input, and its output tells the rest.
                    (Some("failed_precondition" | "not_found"), _) => return Ok(Fed::All),
                    // The container is paused.
                    (_, Some((StatusCode::BAD_GATEWAY, Some(Blame::Caller)))) => {
                        tokio::time::sleep(RETRY_AFTER).await
                    }
                    _ => return Err(error.into()),
                }
            }
            match typed {
                Some((_, true)) => return Ok(Fed::Detached),
                _ if count == 0 => return Ok(Fed::All),
                _ => {}
            }
        }
    }
}
