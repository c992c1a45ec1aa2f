//! A TCP relay on loopback that holds each request back, as a distant store would.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

#[derive(Debug)]
pub struct Proxy {
    pub address: SocketAddr,
    _task: AbortOnDropHandle<()>,
}

impl Proxy {
    /// `target` is a `HOST:PORT` that speaks plain HTTP/1.1.
    pub async fn start(target: &str, delay: Duration) -> Result<Self> {
        let probe = TcpStream::connect(target).await.and_then(|probe| probe.peer_addr());
        let target = probe.with_context(|| format!("cannot reach {target}"))?;
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let address = listener.local_addr()?;
        let task = tokio::spawn(async move {
            let mut relays = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                while relays.try_join_next().is_some() {}
                relays.spawn(relay(client, target, delay));
            }
        });
        Ok(Self { address, _task: AbortOnDropHandle::new(task) })
    }
}

async fn relay(mut client: TcpStream, target: SocketAddr, delay: Duration) -> io::Result<()> {
    let mut server = TcpStream::connect(target).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    // A request begins with whatever the client says first after an answer.
    let answered = AtomicBool::new(true);
    let requests =
        carry(from_client, to_server, || answered.swap(false, Ordering::Relaxed).then_some(delay));
    let answers = carry(from_server, to_client, || {
        answered.store(true, Ordering::Relaxed);
        None
    });
    tokio::try_join!(requests, answers).map(drop)
}

async fn carry(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    delay: impl Fn() -> Option<Duration>,
) -> io::Result<()> {
    let mut buffer = vec![0; 256 << 10];
    while let length @ 1.. = from.read(&mut buffer).await? {
        if let Some(delay) = delay() {
            tokio::time::sleep(delay).await;
        }
        to.write_all(&buffer[..length]).await?;
    }
    to.shutdown().await
}
