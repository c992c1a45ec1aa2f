//! One side of a proxied connection.

use std::io;
use std::net::SocketAddrV4;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use rustix::net::sockopt;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

const KEEPALIVE: Duration = Duration::from_secs(60);

/// Dropped without a shutdown it sends a reset, so that a cut never looks like the end of the data.
#[derive(Debug)]
pub struct Stream {
    socket: TcpStream,
    unread: Bytes,
}

impl Stream {
    pub fn new(socket: TcpStream) -> io::Result<Stream> {
        socket.set_nodelay(true)?;
        socket.set_zero_linger()?;
        // A peer that vanished would hold one of the guest's connections for good.
        sockopt::set_socket_keepalive(&socket, true)?;
        sockopt::set_tcp_keepidle(&socket, KEEPALIVE)?;
        Ok(Stream { socket, unread: Bytes::new() })
    }

    /// The address that the guest connected to, before the firewall redirected it.
    pub fn dialled(&self) -> io::Result<SocketAddrV4> {
        Ok(sockopt::ip_original_dst(&self.socket)?)
    }

    /// Waits for the peer's first byte, and leaves it unread. False if the peer hangs up instead.
    pub async fn speaks(&self) -> bool {
        matches!(self.socket.peek(&mut [0]).await, Ok(1))
    }

    /// Puts back all that was read so far.
    pub fn rewind(&mut self, bytes: Vec<u8>) {
        self.unread = bytes.into();
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        if self.unread.is_empty() {
            return Pin::new(&mut self.socket).poll_read(context, buffer);
        }
        let length = self.unread.len().min(buffer.remaining());
        buffer.put_slice(&self.unread.split_to(length));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        sockopt::set_socket_linger(&self.socket, None)?;
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}
