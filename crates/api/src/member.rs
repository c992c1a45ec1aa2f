//! A node's two ports: one for gateways and other nodes, and one for probes.

use std::convert::Infallible;
use std::sync::Arc;

use aenv_cluster::{Identity, Lease};
use aenv_control::Node;
use aenv_types::access::Caller;
use aenv_types::causes;
use aenv_types::peers::encode_answer;
use axum::Router;
use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use futures_util::FutureExt;
use tokio::net::TcpListener;
use tower_service::Service;

use crate::error::Undone;
use crate::limits::Limits;
use crate::own::node::OPEN_METRICS;
use crate::state::Api;
use crate::tls::Tls;
use crate::{guard, own, router, server, site};

/// The header, `SCHEME://DOMAIN`, that marks a user's request which a gateway has passed on.
pub(crate) const EDGE_HEADER: &str = "aenv-edge";
/// The header of a node's reply that has [`Undone`].
pub(crate) const UNDONE_HEADER: &str = "aenv-undone";
const MOST_CALL_BYTES: usize = 16 << 20;

/// Serves none but the members of the cluster, until it is dropped.
pub async fn serve_members<F: Future<Output = Response> + Send + 'static>(
    listener: TcpListener,
    identity: &Identity,
    answer: impl Fn(Request) -> F + Clone + Send + Sync + 'static,
) -> Infallible {
    let limits = Limits { connections: u32::MAX, ..Limits::default() };
    server::listen(listener, limits, Some(Tls::mutual(identity)), answer).await
}

/// A node's port for the members of its cluster. It takes a gateway's word for who is calling.
pub async fn serve_node(
    listener: TcpListener,
    identity: &Identity,
    api: Api,
    lease: Lease,
) -> Infallible {
    let (router, api) = (router::build(api.limits, |_, _, handler| handler), Arc::new(api));
    let answer = move |mut request: Request| match request.headers_mut().remove(EDGE_HEADER) {
        Some(edge) => answer_user(as_gateway(&api, &edge), router.clone(), request).left_future(),
        None => answer_call(api.clone(), lease.clone(), request).right_future(),
    };
    serve_members(listener, identity, answer).await
}

/// Replies must name the domain of the gateway that the request came through.
fn as_gateway(api: &Api, edge: &HeaderValue) -> Arc<Api> {
    let (scheme, domain) =
        edge.to_str().ok().and_then(|it| it.split_once("://")).unwrap_or_default();
    let mut api = api.clone();
    (api.info.domain, api.info.tls) = (domain.into(), scheme == "https");
    api.into()
}

async fn answer_user(api: Arc<Api>, router: Router, mut request: Request) -> Response {
    let said = request.headers_mut().remove(guard::CALLER_HEADER);
    if let Some(caller) = said.and_then(|it| serde_json::from_slice::<Caller>(it.as_bytes()).ok()) {
        request.extensions_mut().insert(caller);
    }
    let mut response = site::answer(api, router, request).await;
    // A guest's own server must not speak for the node.
    response.headers_mut().remove(UNDONE_HEADER);
    if response.extensions().get::<Undone>().is_some() {
        response.headers_mut().insert(UNDONE_HEADER, HeaderValue::from_static("1"));
    }
    response
}

async fn answer_call(api: Arc<Api>, lease: Lease, request: Request) -> Response {
    let answer = async {
        let body = axum::body::to_bytes(request.into_body(), MOST_CALL_BYTES).await;
        let call = serde_json::from_slice(&body.map_err(|error| causes(&error))?);
        let call = call.map_err(|error| format!("it does not know the call: {error}"))?;
        // A task of its own, so that no move or upload is cut short because its caller has gone.
        let work = tokio::spawn(async move { api.control.cluster.answer(call, &lease).await });
        work.await.map_err(|error| causes(&error))?.map_err(|error| causes(&error))
    };
    encode_answer(answer.await).into_response()
}

/// `/health`, `/ready` and `/metrics`, which need no key and name no sandbox.
pub async fn serve_probes(listener: TcpListener, node: Node, lease: Lease) -> Infallible {
    let standing = lease.standing();
    let ready = async move || match standing.borrow().until > std::time::Instant::now() {
        true => (StatusCode::OK, "ready\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "its lease has lapsed\n"),
    };
    let metrics = async move || ([(header::CONTENT_TYPE, OPEN_METRICS)], node.metrics());
    let router = Router::<()>::new()
        .route("/health", get(own::server::health))
        .route("/ready", get(ready))
        .route("/metrics", get(metrics));
    let answer = move |request: Request| {
        let mut router = router.clone();
        async move { router.call(request).await.into_response() }
    };
    server::listen(listener, Limits { plain_http: true, ..Limits::default() }, None, answer).await
}
