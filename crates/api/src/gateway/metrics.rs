//! What Prometheus reads of a gateway. Each node has metrics of its own.

use aenv_cluster::Fleet;
use aenv_control::access::require;
use aenv_types::access::Need;
use aenv_types::fleet::NodeState;
use axum::extract::Request;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use crate::error::Result;
use crate::own::node::OPEN_METRICS;

#[derive(Default)]
pub(super) struct Metrics {
    pub placements: Counter,
    pub retries: Counter,
}

impl Metrics {
    pub fn reply(&self, fleet: &Fleet, request: &Request) -> Result<Response> {
        request.extensions().get().map(|caller| require(caller, Need::Watch)).transpose()?;
        let (members, nodes) = (fleet.members(), Family::<_, Gauge>::default());
        for state in NodeState::ALL {
            let count = members.values().filter(|member| member.entry.state == state).count();
            nodes.get_or_create(&[("state", state.name())]).set(count.try_into().unwrap_or(0));
        }
        let (mut registry, Metrics { placements, retries }) = (Registry::with_prefix("aenv"), self);
        registry.register("nodes", "The cluster's nodes", nodes);
        registry.register("placements", "Nodes chosen for new sandboxes", placements.clone());
        registry.register("retries", "Requests that waited for another try", retries.clone());
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry)
            .expect("a string takes any text");
        Ok(([(header::CONTENT_TYPE, OPEN_METRICS)], text).into_response())
    }
}
