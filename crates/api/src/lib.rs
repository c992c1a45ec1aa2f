//! The HTTP edge: E2B's routes, our own, and the proxy into guests, all on one port.
#![forbid(unsafe_code)]

mod auth;
mod dashboard;
mod e2b;
mod error;
mod extract;
mod gateway;
mod guard;
mod limits;
mod member;
mod once;
mod own;
mod proxy;
mod request_log;
mod router;
mod server;
mod tls;
mod unread;

use std::convert::Infallible;
use std::sync::Arc;

use aenv_control::Plane;
use aenv_control::access::Gate;
use aenv_types::server::ServerInfo;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use axum::{Router, middleware};
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;
use tower_service::Service;

pub use gateway::{Gateway, serve_gateway};
pub use limits::Limits;
pub use member::{serve_members, serve_node, serve_probes};
pub use router::openapi;
pub use tls::{Tls, TlsError};

#[derive(Clone, Debug)]
pub struct Api {
    pub control: Plane,
    pub gate: Gate,
    pub limits: Limits,
    pub info: ServerInfo,
}

type Shared = axum::extract::State<Arc<Api>>;

/// A single machine's server. It serves until it is dropped.
pub async fn serve(listener: TcpListener, api: Api, tls: Option<Tls>) -> Infallible {
    let (limits, guard) =
        (api.limits, middleware::from_fn_with_state(api.gate.clone(), guard::guard));
    let _leases = AbortOnDropHandle::new(tokio::spawn(api.control.actor().watch_leases()));
    let site = Site::new(api, |keyed| keyed.route_layer(guard));
    server::listen(listener, limits, tls, move |request| site.clone().answer(request)).await
}

/// The routes and the guests of one node.
#[derive(Clone)]
struct Site {
    api: Arc<Api>,
    router: Router,
}

impl Site {
    fn new(api: Api, guard: impl FnOnce(Router<Arc<Api>>) -> Router<Arc<Api>>) -> Self {
        let api = Arc::new(api);
        Self { router: router::build(&api, guard), api }
    }

    async fn answer(mut self, request: Request) -> Response {
        let response = match proxy::Target::of(&request) {
            Some(target) => proxy::forward(&self.api, target, request).await,
            None => self.router.call(request).await.into_response(),
        };
        if let Some(blame) = response.extensions().get() {
            self.api.control.node().count_failure(*blame);
        }
        response
    }
}
