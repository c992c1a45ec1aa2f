//! A cluster's front. It checks keys, answers what needs only the catalog, and passes each other
//! request on to a node as it is. All that it remembers can be read again, so any one will do.

mod demands;
mod merge;
mod metrics;
mod relay;
mod replay;
mod routing;

use std::convert::Infallible;
use std::sync::Arc;

use aenv_cluster::{Directory, Fleet, Identity};
use aenv_control::Actor;
use aenv_control::access::Gate;
use aenv_types::agent;
use aenv_types::peers::Call;
use axum::extract::{FromRequestParts, RawPathParams, Request};
use axum::http::HeaderValue;
use axum::response::{IntoResponse, Response};
use axum::routing::on;
use axum::{Extension, Router};
use tokio::net::TcpListener;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};
use tower_service::Service;

use self::demands::Demands;
use self::relay::Relay;
use self::routing::{Front, Way};
use crate::error::Result;
use crate::guard::guarded;
use crate::limits::Limits;
use crate::proxy::signature::no_signer;
use crate::proxy::{Failure, Target, signature};
use crate::route::{IfDown, Place, Route};
use crate::tls::Tls;
use crate::{auth, router, server};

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
    let router = routes(&front, limits);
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

fn routes(front: &Arc<Front>, limits: Limits) -> Router {
    let mount = |route: Route, method, handler| {
        let shared = Arc::clone(front);
        let pass = async move |request| pass_on(&shared, route.place, request).await;
        let handler = if route.place == Place::Catalog { handler } else { on(method, pass) };
        guarded(&front.gate, route, handler)
    };
    router::build(limits, mount).layer(Extension(front.fleet.clone()))
}

async fn pass_on(front: &Front, place: Place, request: Request) -> Result<Response> {
    let pinned = front.pinned(place, &request)?;
    let (mut head, body) = request.into_parts();
    let params = RawPathParams::from_request_parts(&mut head, &()).await;
    let id = params.iter().flatten().find(|(name, _)| *name == "id").unwrap_or_default().1;
    let mut request = Request::from_parts(head, body);
    let sandbox = |if_down, may_move| {
        id.parse().map_or(Way::Any, |id| Way::Sandbox { id, if_down, may_move })
    };
    let way = match (place, pinned) {
        (Place::Sandbox(_) | Place::Resume, Some(_)) => return Err(routing::not_for_one_node()),
        (_, Some(node)) => Way::Node(node),
        (Place::Sandbox(if_down), _) => sandbox(if_down, false),
        (Place::Resume, _) => sandbox(IfDown::Wait, true),
        (Place::Gateway, _) => return front.metrics.reply(&front.fleet, &request),
        (Place::EveryNode, _) => return Ok(front.merge(request).await?),
        (Place::NamedNode, _) => return Err(routing::needs_a_node(&request)),
        (Place::Create, _) => Way::New(front.demands.of_create(&front.gate, &mut request).await?),
        // If the caller has no such checkpoint, any node will say so.
        (Place::Checkpoint, _) => {
            let records =
                front.gate.records(request.extensions().get().cloned().ok_or_else(auth::nobody)?);
            Way::New(records.checkpoint_demand(id).await.unwrap_or_default())
        }
        (Place::AnyNode | Place::Catalog, _) if request.method().is_safe() => Way::Any,
        (Place::AnyNode | Place::Catalog, _) => Way::Work,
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
                let call = Call::FindSigner { query, writes: signature::of(&request)?.1 };
                (self.directory.search(&call).await.ok_or_else(no_signer)?.0.into(), agent::PORT)
            }
        };
        // No node knows the first key, so none could keep it from the guest.
        let headers = request.headers_mut();
        if headers.get(auth::KEY_HEADER).is_some_and(|given| self.gate.is_key(given.as_bytes())) {
            headers.remove(auth::KEY_HEADER);
        }
        request.extensions_mut().insert(relay::GuestPort(port));
        let way = |id| Way::Sandbox { id, if_down: IfDown::Wait, may_move: false };
        let sent = self.send(id.parse().map_or(Way::Any, way), request).await;
        sent.map_err(|refusal| Failure::from(refusal).at(id, port))
    }
}
