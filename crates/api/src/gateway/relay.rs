//! Passing one request on to one node, and its reply back.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use aenv_cluster::{Identity, Member};
use aenv_control::End;
use aenv_types::access::Caller;
use aenv_types::{agent, causes};
use axum::body::Body;
use axum::extract::Request;
use axum::http::request::Parts;
use axum::http::{HeaderValue, StatusCode, Uri, Version, header};
use axum::response::Response;
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, TryFutureExt};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, MaybeHttpsStream};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;

use super::replay::{Playback, Replay};
use crate::guard::CALLER_HEADER;
use crate::member::{EDGE_HEADER, UNDONE_HEADER};
use crate::proxy;
use crate::proxy::{frames, streams};

const CONNECT_LIMIT: Duration = Duration::from_secs(5);
/// Under the time for which a node keeps a connection that has sent nothing.
const IDLE: Duration = Duration::from_secs(50);
const MOST_IDLE_PER_NODE: usize = 64;

/// The port that a request for a guest is going to. It is among the request's extensions.
#[derive(Clone, Copy)]
pub(super) struct GuestPort(pub u16);

/// A request, in the form in which it goes to any node.
pub(super) struct Outgoing {
    pub head: Parts,
    pub body: Replay,
    upgrade: Option<OnUpgrade>,
}

impl Outgoing {
    pub fn new(mut request: Request) -> Self {
        let host = proxy::host(&request).and_then(|host| HeaderValue::try_from(host).ok());
        let (upgrade, length) =
            (request.extensions_mut().remove(), crate::extract::declared_length(&request));
        let (mut head, body) = request.into_parts();
        streams::keep_upgrade(&mut head.headers);
        head.headers.extend(host.map(|host| (header::HOST, host)));
        head.headers.remove(CALLER_HEADER);
        if let Some(caller) = head.extensions.get::<Caller>() {
            let caller = serde_json::to_string(caller).ok().and_then(|it| it.try_into().ok());
            head.headers
                .extend(caller.map(|it| (header::HeaderName::from_static(CALLER_HEADER), it)));
            head.headers.remove(crate::auth::KEY_HEADER);
            // Upload URLs are made of it, and HTTP/1.1 has no other place for it.
            if let Some(scheme) = head.uri.scheme_str().and_then(|it| it.parse().ok()) {
                head.headers.entry("x-forwarded-proto").or_insert(scheme);
            }
        }
        Self { head, body: Replay::new(body, length), upgrade }
    }
}

pub(super) enum Unsent {
    /// No connection was made.
    Unreachable(String),
    /// The node has done nothing, and says so in this reply.
    Refused(Box<Response>),
    /// It may have been done.
    Broken(String),
}

pub(super) struct Relay {
    client: Client<Connector, Playback>,
    edge: HeaderValue,
}

impl Relay {
    pub fn new(identity: &Identity, edge: HeaderValue) -> Self {
        let name = ServerName::try_from(identity.membership.server_name.clone());
        let name = FixedServerNameResolver::new(name.expect("the members' name is a host name"));
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        let connector =
            Connector(HttpsConnector::new(tcp, identity.dialling.clone(), true, Arc::new(name)));
        let mut builder = Client::builder(TokioExecutor::new());
        builder.pool_timer(TokioTimer::new()).pool_idle_timeout(IDLE);
        Self { client: builder.pool_max_idle_per_host(MOST_IDLE_PER_NODE).build(connector), edge }
    }

    pub async fn send(&self, node: &Member, outgoing: &mut Outgoing) -> Result<Response, Unsent> {
        let Outgoing { head, body, upgrade } = outgoing;
        let path = head.uri.path_and_query().map_or("/", |path| path.as_str());
        let uri =
            Uri::builder().scheme("https").authority(&*node.entry.address).path_and_query(path);
        let mut request = Request::new(body.take());
        *request.uri_mut() = uri.build().map_err(|error| Unsent::Unreachable(error.to_string()))?;
        (*request.method_mut(), *request.headers_mut()) =
            (head.method.clone(), head.headers.clone());
        request.headers_mut().insert(EDGE_HEADER, self.edge.clone());

        let reply = tokio::select! {
            biased;
            reply = self.client.request(request) => reply,
            () = node.gone() => return Err(Unsent::Broken("it died".into())),
        };
        let mut reply = reply.map_err(|error| match error.is_connect() {
            true => Unsent::Unreachable(format!("cannot be reached: {}", causes(&error))),
            false => Unsent::Broken(causes(&error)),
        })?;
        let name = node.entry.name.clone();
        let ended =
            node.gone().map(move |()| End::PlatformFault(format!("its node, {name}, died")));
        if let Some(client) = upgrade.take_if(|_| reply.status() == StatusCode::SWITCHING_PROTOCOLS)
        {
            streams::splice(client, hyper::upgrade::on(&mut reply).map_ok(TokioIo::new), ended);
            return Ok(reply.map(|_| Body::empty()));
        }
        let is_undone = reply.headers_mut().remove(UNDONE_HEADER).is_some();
        let is_agent = head.extensions.get().is_some_and(|GuestPort(port)| *port == agent::PORT);
        let reply = back(reply, is_agent, ended);
        if is_undone { Err(Unsent::Refused(reply.into())) } else { Ok(reply) }
    }
}

fn back(
    mut reply: Response<Incoming>,
    is_agent: bool,
    ended: impl Future<Output = End> + Send + 'static,
) -> Response {
    streams::remove_hop_headers(reply.headers_mut());
    *reply.version_mut() = Version::HTTP_11;
    if is_agent && frames::is_stream(reply.headers()) {
        let whole =
            |body: Incoming| frames::until_end(body.into_data_stream(), ended, frames::node_failed);
        return reply.map(|body| Body::from_stream(whole(body)));
    }
    reply.map(|body| streams::from_guest(body, ended))
}

/// Connects over TLS, and gives up on a node that has not finished the handshake in time.
#[derive(Clone)]
struct Connector(HttpsConnector<HttpConnector>);

impl tower_service::Service<Uri> for Connector {
    type Response = MaybeHttpsStream<TokioIo<TcpStream>>;
    type Error = axum::BoxError;
    type Future = BoxFuture<'static, Result<Self::Response, Self::Error>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.0.poll_ready(context)
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        tokio::time::timeout(CONNECT_LIMIT, self.0.call(uri)).map(|connected| connected?).boxed()
    }
}
