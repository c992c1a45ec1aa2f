//! The transparent proxy that applies domain and header rules.
//!
//! A name is the guest's claim. Whatever a name earns, passage or a secret, goes only to an address
//! that the node itself resolved it to. Connections are made from inside the sandbox's namespace,
//! so the host's rules treat them as the guest's own.

mod http;
mod sniff;
mod stream;
mod tls;

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::Arc;
use std::time::Duration;

use aenv_types::causes;
use aenv_types::history::RefusedKind;
use tokio::io::{AsyncRead, AsyncWrite, copy_bidirectional_with_sizes};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::time::timeout;

pub use stream::Stream;
pub use tls::Tls;

use crate::context::GuestContext;
use crate::dns::Resolver;
use crate::limits::serve_each;
use crate::namespace::Namespace;
use crate::policy::{HTTP, HTTPS};

/// Where the proxy listens, on the gateway's address.
pub const PORT: u16 = 3128;

const MAX_CONNECTIONS: usize = 512;
const MAX_ADDRESSES: usize = 4;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const GREETING_TIMEOUT: Duration = Duration::from_secs(60);
/// After this long, a silent guest may be waiting for a server that speaks first.
const SILENCE: Duration = Duration::from_millis(500);
const BUFFER: usize = 32 << 10;

#[derive(Debug)]
pub struct Proxy {
    pub namespace: Arc<Namespace>,
    pub context: Arc<GuestContext>,
    pub resolver: Arc<Resolver>,
    pub tls: Arc<Tls>,
}

impl Proxy {
    pub async fn serve(self, listener: TcpListener) {
        let proxy = Arc::new(self);
        let serve = |guest| {
            let proxy = proxy.clone();
            async move {
                if let Err(error) = proxy.carry(guest).await {
                    tracing::debug!("a guest's connection ended: {}", causes(&error));
                }
            }
        };
        serve_each(listener, MAX_CONNECTIONS, serve).await;
    }

    async fn carry(&self, guest: TcpStream) -> io::Result<()> {
        let mut guest = Stream::new(guest)?;
        let dialled = guest.dialled()?;
        if ![HTTP, HTTPS].contains(&dialled.port()) {
            return Err(forbidden());
        }
        let speaks_first = self.server_that_speaks_first(&guest, dialled);
        if let Some(server) = timeout(GREETING_TIMEOUT, speaks_first).await? {
            return self.while_allowed(None, *dialled.ip(), splice(guest, server)).await;
        }
        let name = timeout(GREETING_TIMEOUT, sniff::name(&mut guest, dialled.port())).await??;

        let policy = self.context.policy.borrow().clone();
        let has_headers =
            |name: &str| policy.headers(name, dialled.port()).is_some() && policy.resolves(name);
        let direct = policy.reaches(None, *dialled.ip());
        match name.as_deref() {
            Some(name) if has_headers(name) || (!direct && policy.allows(name)) => {
                let (address, server) = self.connect_by_name(name, dialled.port()).await?;
                let relay = async {
                    match dialled.port() {
                        HTTP => http::relay(guest, server, name, HTTP, &self.context).await,
                        _ if has_headers(name) => self.intercept(guest, server, name).await,
                        _ => splice(guest, server).await,
                    }
                };
                self.while_allowed(Some(name), address, relay).await
            }
            name if !direct => {
                let place = name.map_or_else(|| dialled.ip().to_string(), str::to_owned);
                let to = format!("{place}:{}", dialled.port());
                self.context.note_refusal(RefusedKind::Tcp, &to);
                Err(forbidden())
            }
            _ => {
                let server = self.connect(None, dialled).await?;
                self.while_allowed(None, *dialled.ip(), splice(guest, server)).await
            }
        }
    }

    /// Header rules divert every connection to these ports, also one that carries SSH or the like.
    async fn server_that_speaks_first(&self, guest: &Stream, to: SocketAddrV4) -> Option<Stream> {
        let server = async {
            tokio::time::sleep(SILENCE).await;
            let server = self.connect(None, to).await.ok()?;
            server.speaks().await.then_some(server)
        };
        tokio::select! {
            _ = guest.speaks() => None,
            Some(server) = server => Some(server),
        }
    }

    async fn intercept(&self, guest: Stream, server: Stream, name: &str) -> io::Result<()> {
        let handshakes =
            async { tokio::join!(self.tls.accept(guest, name), self.tls.connect(server, name)) };
        match timeout(GREETING_TIMEOUT, handshakes).await? {
            (guest, Ok(server)) => http::relay(guest?, server, name, HTTPS, &self.context).await,
            (guest, Err(error)) => {
                let text = format!("no verified TLS connection to {name}: {}", causes(&error));
                timeout(GREETING_TIMEOUT, http::explain(guest?, &text)).await?
            }
        }
    }

    async fn connect_by_name(&self, name: &str, port: u16) -> io::Result<(Ipv4Addr, Stream)> {
        let mut addresses = self.resolver.addresses(name).await?;
        addresses.retain(|address| self.context.policy.borrow().reaches(Some(name), *address));
        if addresses.is_empty() {
            self.context.note_refusal(RefusedKind::Tcp, &format!("{name}:{port}"));
        }
        let mut failure = io::Error::other(format!("{name} has no address that is allowed"));
        for address in addresses.into_iter().take(MAX_ADDRESSES) {
            match self.connect(Some(name), SocketAddrV4::new(address, port)).await {
                Ok(server) => return Ok((address, server)),
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    async fn connect(&self, name: Option<&str>, to: SocketAddrV4) -> io::Result<Stream> {
        let connect = async {
            let socket = self.namespace.enter(TcpSocket::new_v4)?;
            Stream::new(timeout(CONNECT_TIMEOUT, socket.connect(to.into())).await??)
        };
        self.while_allowed(name, *to.ip(), connect).await
    }

    /// Does not start `work`, or go on with it, once the policy forbids the connection.
    async fn while_allowed<T>(
        &self,
        name: Option<&str>,
        address: Ipv4Addr,
        work: impl Future<Output = io::Result<T>>,
    ) -> io::Result<T> {
        let mut policy = self.context.policy.clone();
        let revoked = async { drop(policy.wait_for(|p| !p.reaches(name, address)).await) };
        // Tokio makes a task that has used its budget look pending, which would let `work` start.
        tokio::select! {
            biased;
            () = tokio::task::unconstrained(revoked) => Err(forbidden()),
            result = work => result,
        }
    }
}

pub async fn splice(mut a: impl Duplex, mut b: impl Duplex) -> io::Result<()> {
    copy_bidirectional_with_sizes(&mut a, &mut b, BUFFER, BUFFER).await.map(drop)
}

pub trait Duplex: AsyncRead + AsyncWrite + Unpin + Send + 'static {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Duplex for T {}

fn forbidden() -> io::Error {
    io::Error::new(io::ErrorKind::PermissionDenied, "the sandbox's policy forbids it")
}
