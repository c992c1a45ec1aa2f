//! A package index on the test's loopback, which fails when it is told to.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio_util::task::AbortOnDropHandle;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Up,
    Refusing,
    Unavailable,
    Hanging,
}

/// `/simple/slow` takes some 6 s, `/simple/nonsense` gets a 500, and all else the text `42`.
pub struct Mirror {
    state: Arc<AtomicU8>,
    listening: Option<AbortOnDropHandle<()>>,
}

impl Mirror {
    pub const FLAG: &str = "--python-index=http://localhost:3143/simple";
    /// As guests have it.
    pub const URL: &str = "http://169.254.0.24:3143/simple";

    pub async fn start() -> Self {
        aenv_harness::isolate();
        let mut mirror = Self { state: Arc::default(), listening: None };
        mirror.set(State::Up).await;
        mirror
    }

    pub async fn set(&mut self, state: State) {
        self.state.store(state as u8, Ordering::Relaxed);
        if state == State::Refusing {
            self.listening = None;
        } else if self.listening.is_none() {
            let (listener, state) =
                (TcpListener::bind("127.0.0.1:3143").await.unwrap(), self.state.clone());
            self.listening = Some(AbortOnDropHandle::new(tokio::spawn(async move {
                while let Ok((stream, _)) = listener.accept().await {
                    tokio::spawn(answer(stream, state.load(Ordering::Relaxed)));
                }
            })));
        }
    }
}

async fn answer(stream: TcpStream, state: u8) -> std::io::Result<()> {
    let (mut stream, mut head) = (BufReader::new(stream), String::new());
    while stream.read_line(&mut head).await? > 2 {}
    let status = match head.split(' ').nth(1) {
        _ if state == State::Hanging as u8 => std::future::pending().await,
        _ if state == State::Unavailable as u8 => 503,
        Some("/simple/nonsense") | None => 500,
        Some(_) => 200,
    };
    let reply = format!("HTTP/1.1 {status} So\r\nConnection: close\r\nContent-Length: 3\r\n\r\n4");
    stream.write_all(reply.as_bytes()).await?;
    if head.contains("/slow") {
        tokio::time::sleep(Duration::from_secs(6)).await;
    }
    stream.write_all(b"2\n").await
}
