//! A cluster's front. It checks keys, answers what needs only the catalog, and passes each other
//! request on to a node as it is. All that it remembers can be read again, so any one will do.

mod metrics;
mod relay;
mod replay;
mod routing;

use std::convert::Infallible;
use std::sync::Arc;

use aenv_cluster::{Call, Directory, Fleet, Identity};
use aenv_control::Actor;
use aenv_control::access::Gate;
use aenv_types::agent;
use axum::extract::{Request, State};
use axum::http::HeaderValue;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, on};
use axum::{Extension, Router, middleware};
use tokio::net::TcpListener;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};
use tower_service::Service;

use self::relay::Relay;
use self::routing::{Demands, Way};
use crate::error::Result;
use crate::proxy::signature::{Signed, no_signer};
use crate::proxy::{Failure, Target};
use crate::{Limits, Tls, auth, guard, own, router, server};

#[derive(Debug)]
pub struct Gateway {
    pub gate: Gate,
    pub fleet: Fleet,
    pub identity: Identity,
    pub limits: Limits,
    /// As in [`aenv_types::server::ServerInfo`].
    pub domain: String,
    /// Has a token for each request that is not yet answered.
    pub requests: TaskTracker,
}

struct Front {
    gate: Gate,
    fleet: Fleet,
    directory: Directory,
    demands: Demands,
    relay: Relay,
    metrics: metrics::Metrics,
}

/// It serves until it is dropped.
pub async fn serve_gateway(
    listener: TcpListener,
    gateway: Gateway,
    tls: Option<Tls>,
) -> Infallible {
    let Gateway { gate, fleet, identity, limits, domain, requests } = gateway;
    let edge = format!("{}://{domain}", if tls.is_some() { "https" } else { "http" });
    let edge = HeaderValue::try_from(edge).expect("a domain is plain text");
    let _leases =
        AbortOnDropHandle::new(tokio::spawn(Actor::Cluster(fleet.clone()).watch_leases()));
    let front = Arc::new(Front {
        directory: Directory::new(fleet.clone()),
        demands: Demands::default(),
        relay: Relay::new(&identity, edge),
        metrics: metrics::Metrics::default(),
        gate,
        fleet,
    });
    let router = router::finish(routes(&front), limits);
    let answer = move |request: Request| {
        let (front, mut router, token) = (Arc::clone(&front), router.clone(), requests.token());
        async move {
            let _token = token;
            match Target::of(&request) {
                Some(target) => front.reach_guest(target, request).await.into_response(),
                None => router.call(request).await.into_response(),
            }
        }
    };
    server::listen(listener, limits, tls, answer).await
}

fn routes(front: &Arc<Front>) -> Router {
    let [keyed, open] = router::of_nodes().map(|routes| {
        let add = |all: Router<_>, (path, methods): (String, _)| {
            let route = Arc::<str>::from(path.as_str());
            let pass = async move |State(front), request| pass_on(front, &route, request).await;
            all.route(&path, on(methods, pass))
        };
        routes.into_iter().fold(Router::new(), add)
    });
    keyed
        .merge(Router::from(router::nodeless()))
        .route_layer(middleware::from_fn_with_state(front.gate.clone(), guard::guard))
        .merge(open)
        .route("/health", get(own::health))
        .layer(Extension(front.fleet.clone()))
        .with_state(Arc::clone(front))
}

async fn pass_on(front: Arc<Front>, route: &str, mut request: Request) -> Result<Response> {
    let pinned = front.pinned(&request)?;
    let way = match route.split('/').position(|part| part == "{id}") {
        Some(at) if route.contains("/sandboxes/") => {
            let id = request.uri().path().split('/').nth(at).and_then(|id| id.parse().ok());
            match id {
                _ if pinned.is_some() => return Err(routing::not_for_one_node()),
                Some(id) => Way::Sandbox(id),
                None => Way::Any,
            }
        }
        _ => match (pinned, route) {
            (Some(node), _) => Way::Node(node),
            (None, "/metrics") => return front.metrics(&request),
            (None, "/aenv/v1/node" | "/aenv/v1/pools/{template}") => {
                return Err(routing::needs_a_node(&request));
            }
            (None, "/sandboxes" | "/v2/sandboxes") => Way::New(front.demand(&mut request).await?),
            (None, _) if route.starts_with("/aenv/v1/checkpoints/{id}/") => Way::New(
                front
                    .checkpoint_demand(request.extensions().get().cloned(), request.uri().clone())
                    .await,
            ),
            (None, _) if request.method().is_safe() => Way::Any,
            (None, _) => Way::Work,
        },
    };
    Ok(front.send(way, request).await?)
}

impl Front {
    async fn reach_guest(
        &self,
        target: Target,
        mut request: Request,
    ) -> std::result::Result<Response, Failure> {
        let (id, port) = match target {
            Target::Invalid(problem) => return Err(Failure::invalid(problem)),
            Target::Port { sandbox, port } => (sandbox, port),
            Target::SignedFile => {
                let query = request.uri().query().unwrap_or_default().to_owned();
                let call = Call::FindSigner { query, writes: Signed::of(&request)?.writes };
                (self.directory.search(&call).await.ok_or_else(no_signer)?.0.into(), agent::PORT)
            }
        };
        // No node knows the first key, so none could keep it from the guest.
        let headers = request.headers_mut();
        if headers.get(auth::KEY_HEADER).is_some_and(|given| self.gate.is_key(given.as_bytes())) {
            headers.remove(auth::KEY_HEADER);
        }
        request.extensions_mut().insert(relay::GuestPort(port));
        let sent = self.send(id.parse().map_or(Way::Any, Way::Sandbox), request).await;
        sent.map_err(|refusal| Failure::from(refusal).at(id, port))
    }
}
