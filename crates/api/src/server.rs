//! Accepting connections, and sending each request to a guest or to a route.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::http::{Request, StatusCode};
use axum::response::{IntoResponse, Response};
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tower_service::Service;

use crate::error::ApiError;
use crate::{Api, Tls, proxy, router};

/// Longer than the 300 s for which the SDKs keep an idle connection, so they never meet a closed one.
const IDLE_LIMIT: Duration = Duration::from_secs(620);
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(60);
/// Each running command is a stream, and an SDK puts all of them on one connection.
const MOST_STREAMS: u32 = 10_000;
const TLS_HANDSHAKE_BYTE: u8 = 0x16;

#[derive(Clone)]
struct Edge {
    api: Arc<Api>,
    router: Router,
}

/// Serves until it is dropped. With `tls`, the port speaks plain HTTP only to loopback.
pub async fn serve(listener: TcpListener, api: Api, tls: Option<Tls>) -> Infallible {
    let api = Arc::new(api);
    let edge = Edge { router: router::build(&api), api };
    loop {
        match listener.accept().await {
            Ok((stream, peer)) => {
                drop(tokio::spawn(edge.clone().accept(stream, peer, tls.clone())))
            }
            Err(error) => {
                // Out of descriptors, as a rule. Trying again at once would only spin.
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

impl Edge {
    async fn accept(self, stream: TcpStream, peer: SocketAddr, tls: Option<Tls>) -> Option<()> {
        stream.set_nodelay(true).ok()?;
        let mut first = [0];
        tokio::time::timeout(IDLE_LIMIT, stream.peek(&mut first)).await.ok()?.ok()?;
        match tls {
            Some(tls) if first == [TLS_HANDSHAKE_BYTE] => {
                let stream =
                    tokio::time::timeout(HANDSHAKE_LIMIT, tls.accept(stream)).await.ok()?.ok()?;
                self.converse(stream, true).await;
            }
            tls => {
                self.converse(stream, tls.is_none() || peer.ip().to_canonical().is_loopback()).await
            }
        }
        Some(())
    }

    async fn converse(
        self,
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        allowed: bool,
    ) {
        let mut builder = auto::Builder::new(TokioExecutor::new());
        builder.http1().timer(TokioTimer::new()).header_read_timeout(IDLE_LIMIT);
        let mut http2 = builder.http2();
        http2
            .timer(TokioTimer::new())
            .keep_alive_interval(IDLE_LIMIT)
            .max_concurrent_streams(MOST_STREAMS);
        // With the default window, one upload that a guest is slow to take would stall the rest.
        http2.initial_stream_window_size(1 << 20).initial_connection_window_size(16 << 20);
        let service = hyper::service::service_fn(move |request| {
            let edge = self.clone();
            async move { Ok::<_, Infallible>(edge.answer(request, allowed).await) }
        });
        if let Err(error) =
            builder.serve_connection_with_upgrades(TokioIo::new(stream), service).await
        {
            tracing::debug!("a connection failed: {error}");
        }
    }

    async fn answer(mut self, request: Request<Incoming>, allowed: bool) -> Response {
        if !allowed {
            return ApiError::new(StatusCode::BAD_REQUEST, "this port takes HTTPS").into_response();
        }
        let request = request.map(Body::new);
        match proxy::Target::of(&request) {
            Some(target) => proxy::forward(&self.api, target, request).await,
            None => self.router.call(request).await.into_response(),
        }
    }
}
