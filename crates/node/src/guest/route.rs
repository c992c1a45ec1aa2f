//! The way into a running guest: its agent and its ports.

use std::error::Error;
use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use aenv_net::Dialer;
use aenv_types::Blame;
use aenv_types::agent::{ACCEPT_PATH, PORT, TUNNEL_PATH};
use aenv_vmm::AgentPort;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::upgrade::Upgraded;
use hyper::{Request, Response, StatusCode, Uri, header};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustix::io::Errno;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio_util::either::Either;

use super::End;
use super::activity::{Activity, OpenRequest};

const DIAL_LIMIT: Duration = Duration::from_secs(45);
const MOST_IDLE_CONNECTIONS: usize = 8;

pub type RequestBody = UnsyncBoxBody<Bytes, Box<dyn Error + Send + Sync>>;

pub(super) fn whole(bytes: Bytes) -> RequestBody {
    Full::new(bytes).map_err(|never| match never {}).boxed_unsync()
}

#[derive(Debug, thiserror::Error)]
pub enum RouteError {
    #[error("{0}")]
    Ended(End),
    #[error("nothing listens on the port")]
    Closed,
    #[error("cannot reach the guest")]
    Unreachable(#[source] Box<dyn Error + Send + Sync>),
}

impl RouteError {
    pub fn blame(&self) -> Blame {
        let is_hosts = |error: &(dyn Error + 'static)| {
            let errno = error.downcast_ref().and_then(Errno::from_io_error);
            matches!(errno, Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS))
        };
        let mut causes = std::iter::successors(self.source(), |error| (*error).source());
        match self {
            Self::Ended(end) => end.blame(),
            _ if causes.any(is_hosts) => Blame::Platform,
            Self::Closed | Self::Unreachable(_) => Blame::Agent,
        }
    }
}

fn unreachable(error: impl Error + Send + Sync + 'static) -> RouteError {
    RouteError::Unreachable(error.into())
}

#[derive(Clone, Debug)]
pub struct Route {
    dialer: Dialer,
    /// A capture resets the connections of `dialer`, and spares those that the agent carries.
    prefers_tunnel: bool,
    agent: Client<AgentConnector, RequestBody>,
    end: watch::Receiver<Option<End>>,
    pub(crate) activity: Activity,
    /// Keeps the sandbox awake, as do this route's clones and its [`Route::ended`].
    request: Option<Arc<OpenRequest>>,
}

impl Route {
    pub(super) fn new(
        dialer: Dialer,
        port: Option<AgentPort>,
        end: watch::Receiver<Option<End>>,
    ) -> Self {
        let prefers_tunnel = port.is_some();
        let agent = Client::builder(TokioExecutor::new())
            .pool_idle_timeout(None)
            .pool_max_idle_per_host(MOST_IDLE_CONNECTIONS)
            .build(AgentConnector(dialer.clone(), port));
        Self { dialer, prefers_tunnel, agent, end, activity: Activity::new(), request: None }
    }

    /// The same way in, for a user's request. `None` if the sandbox is falling asleep.
    pub(crate) fn for_request(&self) -> Option<Self> {
        Some(Self { request: Some(Arc::new(self.activity.open_request()?)), ..self.clone() })
    }

    /// Waits for the guest to end. A dead guest closes no connection, so every user of one must.
    pub fn ended(&self) -> impl Future<Output = End> + Send + use<> {
        let (mut end, request) = (self.end.clone(), self.request.clone());
        async move {
            let _request = request;
            let end = end.wait_for(Option::is_some).await.ok().and_then(|end| end.clone());
            end.unwrap_or_else(|| End::PlatformFault("its task ended".into()))
        }
    }

    async fn unless_ended<T>(
        &self,
        work: impl Future<Output = Result<T, RouteError>>,
    ) -> Result<T, RouteError> {
        tokio::select! {
            biased;
            end = self.ended() => Err(RouteError::Ended(end)),
            result = work => result,
        }
    }

    /// Sends a request, of whose URI only the path and the query count.
    pub async fn send_to_agent(
        &self,
        mut request: Request<RequestBody>,
    ) -> Result<Response<Incoming>, RouteError> {
        let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
        let uri = Uri::builder().scheme("http").authority("agent").path_and_query(path).build();
        *request.uri_mut() = uri.map_err(unreachable)?;
        self.unless_ended(async { self.agent.request(request).await.map_err(unreachable) }).await
    }

    /// Connects to one of the guest's own ports, and if `loopback` allows it, to a listener that
    /// is bound to the guest's loopback alone.
    pub async fn dial(
        &self,
        port: u16,
        loopback: bool,
    ) -> Result<Either<TcpStream, TokioIo<Upgraded>>, RouteError> {
        self.unless_ended(async {
            if loopback
                && self.prefers_tunnel
                && let Ok(tunnel) = self.tunnel(format!("{TUNNEL_PATH}?port={port}")).await
            {
                return Ok(Either::Right(tunnel));
            }
            match dial(&self.dialer, port).await {
                Ok(stream) => Ok(Either::Left(stream)),
                Err(error) if error.kind() != io::ErrorKind::ConnectionRefused => {
                    Err(unreachable(error))
                }
                Err(_) if loopback && !self.prefers_tunnel => {
                    self.tunnel(format!("{TUNNEL_PATH}?port={port}")).await.map(Either::Right)
                }
                Err(_) => Err(RouteError::Closed),
            }
        })
        .await
    }

    /// Has the guest connect to another host, under its own network policy.
    pub async fn dial_out(
        &self,
        address: Ipv4Addr,
        port: u16,
    ) -> Result<TokioIo<Upgraded>, RouteError> {
        self.tunnel(format!("{TUNNEL_PATH}?port={port}&address={address}")).await
    }

    /// Takes a connection that is waiting at a port which is forwarded out of the guest.
    pub async fn accept(&self, port: u16) -> Result<TokioIo<Upgraded>, RouteError> {
        self.tunnel(format!("{ACCEPT_PATH}?port={port}")).await
    }

    pub(crate) async fn get(&self, path: &str) -> Result<Response<Incoming>, RouteError> {
        self.send_to_agent(Request::get(path).body(whole(Bytes::new())).map_err(unreachable)?).await
    }

    async fn tunnel(&self, path: String) -> Result<TokioIo<Upgraded>, RouteError> {
        let request = Request::get(path)
            .header(header::CONNECTION, "upgrade")
            .header(header::UPGRADE, "tcp")
            .body(whole(Bytes::new()));
        let response = self.send_to_agent(request.map_err(unreachable)?);
        let response = tokio::time::timeout(DIAL_LIMIT, response).await.map_err(unreachable)??;
        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            return Err(RouteError::Closed);
        }
        hyper::upgrade::on(response).await.map(TokioIo::new).map_err(unreachable)
    }
}

async fn dial(dialer: &Dialer, port: u16) -> io::Result<TcpStream> {
    tokio::time::timeout(DIAL_LIMIT, dialer.dial(port)).await?
}

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

impl Connection for Box<dyn Stream> {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}

#[derive(Clone, Debug)]
struct AgentConnector(Dialer, Option<AgentPort>);

impl tower_service::Service<Uri> for AgentConnector {
    type Response = TokioIo<Box<dyn Stream>>;
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Uri) -> Self::Future {
        let Self(dialer, port) = self.clone();
        Box::pin(async move {
            let stream: Box<dyn Stream> = match port {
                Some(port) => Box::new(tokio::time::timeout(DIAL_LIMIT, port.dial()).await??),
                None => Box::new(dial(&dialer, PORT).await?),
            };
            Ok(TokioIo::new(stream))
        })
    }
}
