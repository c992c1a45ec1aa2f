//! A node's two ports: one for gateways and other nodes, and one for probes.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;

use aenv_cluster::{CALL_PATH, Call, Identity, Lease};
use aenv_control::{Kind, Plane, Refusal};
use aenv_types::fleet::Drained;
use aenv_types::peers::{PEER_PATH, encode_answer};
use aenv_types::server::ServerInfo;
use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Router, middleware};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tower_service::Service;

use crate::error::Undone;
use crate::own::node::OPEN_METRICS;
use crate::proxy::signature::Signed;
use crate::{Api, Limits, Site, Tls, guard, own, server};

/// On each user's request that a gateway passes on, and on nothing else: `SCHEME://DOMAIN`.
pub(crate) const EDGE_HEADER: &str = "aenv-edge";
/// On a reply that has [`Undone`].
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

struct Member {
    api: Api,
    lease: Lease,
    /// Replies name the gateway's domain, so there is one for each.
    sites: Mutex<HashMap<HeaderValue, Site>>,
}

pub async fn serve_node(
    listener: TcpListener,
    identity: &Identity,
    api: Api,
    lease: Lease,
) -> Infallible {
    let member = Arc::new(Member { api, lease, sites: Mutex::default() });
    serve_members(listener, identity, move |request| Arc::clone(&member).answer(request)).await
}

impl Member {
    async fn answer(self: Arc<Self>, mut request: Request) -> Response {
        let Some(edge) = request.headers_mut().remove(EDGE_HEADER) else {
            return self.answer_member(request).await;
        };
        let mut response = self.site(edge).answer(request).await;
        // A guest's own server must not speak for the node.
        response.headers_mut().remove(UNDONE_HEADER);
        if response.extensions().get::<Undone>().is_some() {
            response.headers_mut().insert(UNDONE_HEADER, HeaderValue::from_static("1"));
        }
        response
    }

    fn site(&self, edge: HeaderValue) -> Site {
        let mut sites = self.sites.lock();
        let site = sites.entry(edge).or_insert_with_key(|edge| {
            let (scheme, domain) =
                edge.to_str().ok().and_then(|it| it.split_once("://")).unwrap_or_default();
            let info = ServerInfo {
                domain: domain.into(),
                tls: scheme == "https",
                ..self.api.info.clone()
            };
            let api = Api { info, ..self.api.clone() };
            Site::new(api, |keyed| keyed.route_layer(middleware::from_fn(guard::trust)))
        });
        site.clone()
    }

    async fn answer_member(self: Arc<Self>, request: Request) -> Response {
        let (head, body) = request.into_parts();
        let Ok(body) = axum::body::to_bytes(body, MOST_CALL_BYTES).await else {
            return StatusCode::BAD_REQUEST.into_response();
        };
        match head.uri.path() {
            PEER_PATH => self.api.control.node().answer_peer(&body).await.into_response(),
            CALL_PATH => {
                let answer = match serde_json::from_slice(&body) {
                    // A task of its own, so that no move is cut short because its caller has gone.
                    Ok(call) => tokio::spawn(self.call(call)).await.map_err(|it| it.to_string()),
                    Err(error) => Err(format!("it does not know the call: {error}")),
                };
                encode_answer(answer.map(|value| value.to_string().into())).into_response()
            }
            _ => StatusCode::NOT_FOUND.into_response(),
        }
    }

    async fn call(self: Arc<Self>, call: Call) -> Value {
        let plane = &self.api.control;
        match call {
            Call::Uphold(witness) => json!(self.lease.upholds(&witness)),
            Call::Find(id) => json!(plane.live(&id).and(Some(id))),
            Call::FindSigner { query, writes } => {
                let uri = format!("/?{query}").parse().unwrap_or_default();
                json!(Signed::in_uri(&uri, writes).ok().and_then(|signed| signed.signer(plane)))
            }
            Call::Attend { sandbox, wake } => json!(plane.node().attend_to(&sandbox, wake)),
            Call::Give { sandbox, to } => json!(plane.give(&sandbox, to).await),
            Call::Drain => json!(self.drain().await),
            Call::Act(sandbox, act) => json!(plane.act(&sandbox, act).await),
            Call::Capture(sandbox) => json!(plane.capture_here(&sandbox).await),
            Call::Start(child) => json!(plane.start_child(*child).await),
        }
    }

    async fn drain(&self) -> Result<Drained, Refusal> {
        // The renewal tells it that it is drained, and so closes it.
        let renewed = self.lease.renew().await;
        renewed.map_err(|error| Refusal::new(Kind::Down, aenv_types::causes(&error)))?;
        self.api.control.drain().await
    }
}

/// `/health`, `/ready` and `/metrics`, which need no key and name no sandbox.
pub async fn serve_probes(listener: TcpListener, plane: Plane, lease: Lease) -> Infallible {
    let standing = lease.standing();
    let ready = async move || match standing.borrow().until > std::time::Instant::now() {
        true => (StatusCode::OK, "ready\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "its lease has lapsed\n"),
    };
    let metrics = async move || ([(header::CONTENT_TYPE, OPEN_METRICS)], plane.node().metrics());
    let router = Router::<()>::new()
        .route("/health", get(own::health))
        .route("/ready", get(ready))
        .route("/metrics", get(metrics));
    let answer = move |request: Request| {
        let mut router = router.clone();
        async move { router.call(request).await.into_response() }
    };
    server::listen(listener, Limits { plain_http: true, ..Limits::default() }, None, answer).await
}
