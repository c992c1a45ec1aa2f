//! Relaying HTTP/1 requests for one name, with that name's headers set.

use std::convert::Infallible;
use std::io;
use std::pin::pin;
use std::sync::OnceLock;

use bytes::Bytes;
use http::header::{CONNECTION, CONTENT_TYPE, HOST, HeaderValue};
use http::{Method, Request, Response, StatusCode};
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1::{self as client, SendRequest};
use hyper::server::conn::http1 as server;
use hyper::service::service_fn;
use hyper::upgrade::{self, OnUpgrade};
use hyper_util::rt::TokioIo;
use tokio::sync::Mutex;

use super::sniff::without_port;
use super::{Duplex, splice};
use crate::context::GuestContext;

const MAX_BUFFER: usize = 128 << 10;

type Reply = Response<Either<Incoming, Full<Bytes>>>;

struct Relay<'a> {
    name: &'a str,
    port: u16,
    context: &'a GuestContext,
    server: Mutex<SendRequest<Incoming>>,
    /// The guest's side and the server's, once they agree to switch protocols.
    upgrade: OnceLock<(OnUpgrade, OnUpgrade)>,
}

/// The guest's connection lasts as long as the server's, as it would with nothing between them.
pub async fn relay(
    guest: impl Duplex,
    server: impl Duplex,
    name: &str,
    port: u16,
    context: &GuestContext,
) -> io::Result<()> {
    let (sender, outbound) = client::Builder::new()
        .preserve_header_case(true)
        .max_buf_size(MAX_BUFFER)
        .handshake(TokioIo::new(server))
        .await
        .map_err(io::Error::other)?;
    let relay = Relay { name, port, context, server: Mutex::new(sender), upgrade: OnceLock::new() };
    {
        let inbound = server::Builder::new()
            .preserve_header_case(true)
            .auto_date_header(false)
            .max_buf_size(MAX_BUFFER)
            .serve_connection(TokioIo::new(guest), service_fn(|request| relay.forward(request)));
        let mut inbound = pin!(inbound.with_upgrades());
        let server_left = async {
            // A failure reaches the guest through the request or the body that it breaks.
            let _ = outbound.with_upgrades().await;
            // An upgrade also ends that future, and is known only once the request is answered.
            drop(relay.server.lock().await);
        };
        let served = tokio::select! {
            served = &mut inbound => served,
            () = server_left => {
                if relay.upgrade.get().is_none() {
                    inbound.as_mut().graceful_shutdown();
                }
                inbound.await
            }
        };
        served.map_err(io::Error::other)?;
    }
    let Some((guest, server)) = relay.upgrade.into_inner() else { return Ok(()) };
    let (guest, server) = tokio::try_join!(guest, server).map_err(io::Error::other)?;
    splice(TokioIo::new(guest), TokioIo::new(server)).await
}

/// Tells the guest why its request went nowhere.
pub async fn explain(guest: impl Duplex, text: &str) -> io::Result<()> {
    let answer = |_| async { Ok::<_, Infallible>(refusal(StatusCode::BAD_GATEWAY, text)) };
    let connection =
        server::Builder::new().serve_connection(TokioIo::new(guest), service_fn(answer));
    connection.await.map_err(io::Error::other)
}

impl Relay<'_> {
    async fn forward(&self, mut request: Request<Incoming>) -> hyper::Result<Reply> {
        if !self.is_for_this_name(&request) {
            let text = format!("this connection serves only {}", self.name);
            return Ok(refusal(StatusCode::MISDIRECTED_REQUEST, &text));
        }
        // CONNECT would open a tunnel past the check above; TRACE echoes the headers set below.
        let is = |method: Method| request.method().as_str().eq_ignore_ascii_case(method.as_str());
        if is(Method::CONNECT) || is(Method::TRACE) {
            let text = format!("{} is not passed on", request.method());
            return Ok(refusal(StatusCode::METHOD_NOT_ALLOWED, &text));
        }
        if let Some(headers) = self.context.policy.borrow().headers(self.name, self.port) {
            request.headers_mut().extend(headers.clone());
        }

        let guest = upgrade::on(&mut request);
        let mut server = self.server.lock().await;
        server.ready().await?;
        let mut response = server.send_request(request).await?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            self.upgrade.get_or_init(|| (guest, upgrade::on(&mut response)));
        }
        Ok(response.map(Either::Left))
    }

    /// One address often serves many sites, and any of these could choose another of them.
    fn is_for_this_name(&self, request: &Request<Incoming>) -> bool {
        let matches = |text: &[u8]| without_port(text).is_some_and(|name| name == self.name);
        let mut hosts = request.headers().get_all(HOST).iter();
        hosts.next().is_some_and(|host| matches(host.as_bytes()))
            && hosts.next().is_none()
            && request.uri().authority().is_none_or(|host| matches(host.as_str().as_bytes()))
    }
}

fn refusal(status: StatusCode, text: &str) -> Reply {
    let mut reply = Response::new(Either::Right(Full::from(format!("aenv: {text}\n"))));
    *reply.status_mut() = status;
    reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain"));
    reply.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    reply
}
