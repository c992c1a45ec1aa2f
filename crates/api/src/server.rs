//! Accepting connections, and handing on their requests.

use std::convert::Infallible;
use std::io::Write;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::extract::Request;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio_util::io::InspectReader;

use crate::error::ApiError;
use crate::guard::Peer;
use crate::limits::{Admitted, Connections, Limits, MOST_HEAD_BYTES};
use crate::raw_targets::Escaping;
use crate::tls::Tls;
use crate::{request_log, unread};

/// Longer than the 300 s for which the SDKs keep an idle connection, so they never meet a closed one.
const IDLE_LIMIT: Duration = Duration::from_secs(620);
/// Each running command is a stream, and an SDK puts all of them on one connection.
const MOST_STREAMS: u32 = 10_000;
const TLS_HANDSHAKE_BYTE: u8 = 0x16;

#[derive(Clone)]
struct Edge<A> {
    limits: Limits,
    answer: A,
}

struct Client {
    peer: IpAddr,
    /// False if it speaks plain HTTP and may not.
    allowed: bool,
    asked: Arc<AtomicBool>,
}

/// Serves until it is dropped. Unless its limits say so, it speaks plain HTTP only to loopback.
pub(crate) async fn listen<F: Future<Output = Response> + Send + 'static>(
    listener: TcpListener,
    limits: Limits,
    tls: Option<Tls>,
    answer: impl Fn(Request) -> F + Clone + Send + Sync + 'static,
) -> Infallible {
    let (edge, connections) = (Edge { limits, answer }, Connections::default());
    loop {
        match listener.accept().await {
            Ok((stream, peer)) => {
                let peer = peer.ip().to_canonical();
                match connections.admit(peer, limits.connections) {
                    Some(admitted) => {
                        drop(tokio::spawn(edge.clone().accept(stream, peer, admitted, tls.clone())))
                    }
                    None => turn_away(stream),
                }
            }
            Err(error) => {
                // Out of descriptors, as a rule. Trying again at once would only spin.
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

/// Refuses a connection at once, and so without reading its request or speaking TLS.
fn turn_away(stream: TcpStream) {
    const BODY: &str = r#"{"code":503,"message":"the server has all the connections it may"}"#;
    let head = "HTTP/1.1 503 Service Unavailable\r\nRetry-After: 1\r\nConnection: close";
    let reply = format!("{head}\r\nContent-Length: {}\r\n\r\n{BODY}", BODY.len());
    let _ = stream.into_std().and_then(|mut stream| stream.write_all(reply.as_bytes()));
}

impl<A, F> Edge<A>
where
    A: Fn(Request) -> F + Clone + Send + Sync + 'static,
    F: Future<Output = Response> + Send + 'static,
{
    /// A connection that has sent no whole request after a while is closed.
    async fn accept(self, stream: TcpStream, peer: IpAddr, admitted: Admitted, tls: Option<Tls>) {
        let (limits, asked) = (self.limits, Arc::new(AtomicBool::new(false)));
        let client = Client { peer, allowed: true, asked: Arc::clone(&asked) };
        let served = async {
            stream.set_nodelay(true).ok()?;
            let mut first = [0];
            stream.peek(&mut first).await.ok()?;
            match tls {
                Some(tls) if first == [TLS_HANDSHAKE_BYTE] || tls.is_mutual => {
                    self.converse(tls.accept(stream).await.ok()?, admitted, client).await;
                }
                _ => {
                    let allowed = limits.plain_http || peer.is_loopback();
                    self.converse(stream, admitted, Client { allowed, ..client }).await;
                }
            }
            Some(())
        };
        let mut served = std::pin::pin!(served);
        let is_over = tokio::time::timeout(limits.patience, &mut served).await.is_ok();
        if !is_over && asked.load(Ordering::Relaxed) {
            served.await;
        }
    }

    async fn converse(
        self,
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        admitted: Admitted,
        client: Client,
    ) {
        // The stream keeps its place among the connections, also once an upgrade has taken it from here.
        let stream = InspectReader::new(stream, move |_| {
            let _held = &admitted;
        });
        let (reader, writer) = tokio::io::split(stream);
        let stream = tokio::io::join(Escaping::new(reader), writer);
        let mut builder = auto::Builder::new(TokioExecutor::new());
        let mut http1 = builder.http1();
        http1.timer(TokioTimer::new()).header_read_timeout(IDLE_LIMIT);
        http1.max_buf_size(MOST_HEAD_BYTES as usize);
        let mut http2 = builder.http2();
        http2
            .timer(TokioTimer::new())
            .keep_alive_interval(IDLE_LIMIT)
            .max_header_list_size(MOST_HEAD_BYTES)
            .max_concurrent_streams(MOST_STREAMS);
        // With the default window, one upload that a guest is slow to take would stall the rest.
        http2.initial_stream_window_size(1 << 20).initial_connection_window_size(16 << 20);
        let service = hyper::service::service_fn(move |mut request: Request<Incoming>| {
            let (edge, allowed) = (self.clone(), client.allowed);
            client.asked.store(true, Ordering::Relaxed);
            request.extensions_mut().insert(Peer(client.peer));
            async move { Ok::<_, Infallible>(edge.answer(request, allowed).await) }
        });
        if let Err(error) =
            builder.serve_connection_with_upgrades(TokioIo::new(stream), service).await
        {
            tracing::debug!("a connection failed: {error}");
        }
    }

    async fn answer(self, request: Request<Incoming>, allowed: bool) -> Response {
        if !allowed {
            return ApiError::new(StatusCode::BAD_REQUEST, "this port takes HTTPS").into_response();
        }
        request_log::logged(unread::read_when_dropped(request), self.answer).await
    }
}
