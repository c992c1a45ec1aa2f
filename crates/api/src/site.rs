//! Serving the routes and the guests of one node.

use std::convert::Infallible;
use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::response::IntoResponse;
use axum::response::Response;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;
use tower_service::Service;

use crate::guard::guarded;
use crate::proxy::Target;
use crate::state::Api;
use crate::tls::Tls;
use crate::{proxy, router, server};

/// A single machine's server. It serves until it is dropped.
pub async fn serve(listener: TcpListener, api: Api, tls: Option<Tls>) -> Infallible {
    let _leases = AbortOnDropHandle::new(tokio::spawn(api.control.cluster.actor().watch_leases()));
    let router = router::build(api.limits, |route, _, handler| guarded(&api.gate, route, handler));
    let (limits, api) = (api.limits, Arc::new(api));
    server::listen(listener, limits, tls, move |request| {
        answer(api.clone(), router.clone(), request)
    })
    .await
}

pub(crate) async fn answer(api: Arc<Api>, mut router: Router, mut request: Request) -> Response {
    let response = match Target::of(&request) {
        Some(target) => proxy::forward(&api, target, request).await,
        None => {
            request.extensions_mut().insert(api.clone());
            router.call(request).await.into_response()
        }
    };
    if let Some(blame) = response.extensions().get() {
        api.control.node.count_failure(*blame);
    }
    response
}
