//! A sandbox's network settings.

use std::collections::BTreeMap;

use aenv_control::OutboundRequest;
use aenv_types::sandbox::{Ingress, Settings};
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use crate::auth::User;
use crate::error::{ApiError, Result};
use crate::extract::{Body, Path};
use crate::route::{Routes, SANDBOX};

pub(super) fn routes() -> Routes {
    routes! { update_network: SANDBOX }
}

#[derive(Default, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct Network {
    allow_public_traffic: Option<bool>,
    expose_localhost_ports: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    mask_request_host: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    https_ports: Option<Vec<u16>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    allow_out: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    deny_out: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    dns_servers: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    rules: Option<BTreeMap<String, Vec<Rule>>>,
    /// False closes the operator's package mirrors, which the other fields leave open.
    #[serde(skip_serializing_if = "Option::is_none")]
    allow_mirrors: Option<bool>,
    /// Refused.
    #[serde(skip_serializing)]
    egress_proxy: Option<Value>,
}

#[derive(Deserialize, Serialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Rule {
    transform: Option<Transform>,
}

#[derive(Deserialize, Serialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Transform {
    #[serde(default)]
    headers: BTreeMap<String, String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct NetworkUpdate {
    allow_out: Option<Vec<String>>,
    deny_out: Option<Vec<String>>,
    dns_servers: Option<Vec<String>>,
    rules: Option<BTreeMap<String, Vec<Rule>>>,
    allow_mirrors: Option<bool>,
    /// Refused.
    egress_proxy: Option<Value>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
}

impl NetworkUpdate {
    fn into_request(self) -> Result<OutboundRequest> {
        if self.egress_proxy.is_some() {
            return Err(ApiError::unsupported(
                "egressProxy",
                "route the host's own traffic instead",
            ));
        }
        let headers = |rules: Vec<Rule>| {
            rules.into_iter().flat_map(|rule| rule.transform).flat_map(|t| t.headers).collect()
        };
        Ok(OutboundRequest {
            internet: self.allow_internet_access,
            hides_mirrors: self.allow_mirrors == Some(false),
            allow: self.allow_out.unwrap_or_default(),
            deny: self.deny_out.unwrap_or_default(),
            dns_servers: self.dns_servers,
            headers: self
                .rules
                .into_iter()
                .flatten()
                .map(|(domain, rules)| (domain, headers(rules)))
                .collect(),
        })
    }
}

impl Network {
    pub fn split(self, allow_internet_access: Option<bool>) -> Result<(Ingress, OutboundRequest)> {
        let ingress = Ingress {
            token: (self.allow_public_traffic == Some(false)).then(String::new),
            host_mask: self.mask_request_host,
            https_ports: self.https_ports.unwrap_or_default(),
            hide_loopback: self.expose_localhost_ports == Some(false),
        };
        let Self { allow_out, deny_out, dns_servers, rules, allow_mirrors, egress_proxy, .. } =
            self;
        let outbound = NetworkUpdate {
            allow_out,
            deny_out,
            dns_servers,
            rules,
            allow_mirrors,
            egress_proxy,
            allow_internet_access,
        };
        Ok((ingress, outbound.into_request()?))
    }

    /// A header's value may be a secret itself, and not only name one.
    pub fn without_values(mut self) -> Self {
        let rules = self.rules.iter_mut().flat_map(BTreeMap::values_mut).flatten();
        for transform in rules.filter_map(|rule| rule.transform.as_mut()) {
            transform.headers.values_mut().for_each(String::clear);
        }
        self
    }

    pub fn of(Settings { ingress, outbound, .. }: &Settings) -> Self {
        fn some<T: Clone>(list: &[T]) -> Option<Vec<T>> {
            (!list.is_empty()).then(|| list.to_vec())
        }
        let rule = |headers: &[_]| Rule {
            transform: Some(Transform { headers: headers.iter().cloned().collect() }),
        };
        let rules = outbound
            .egress
            .headers
            .iter()
            .map(|(domain, headers)| (domain.clone(), vec![rule(headers)]));
        Self {
            allow_public_traffic: Some(ingress.token.is_none()),
            expose_localhost_ports: Some(!ingress.hide_loopback),
            mask_request_host: ingress.host_mask.clone(),
            https_ports: some(&ingress.https_ports),
            allow_out: some(&outbound.allow),
            deny_out: some(&outbound.deny),
            dns_servers: outbound.dns_servers.clone(),
            rules: Some(rules.collect()).filter(|rules: &BTreeMap<_, _>| !rules.is_empty()),
            allow_mirrors: outbound.egress.hides_mirrors.then_some(false),
            egress_proxy: None,
        }
    }
}

/// Replace the outbound policy. What is left out is cleared.
#[utoipa::path(put, path = "/sandboxes/{id}/network", params(("id" = String, Path)),
    request_body = NetworkUpdate, responses((status = 204)))]
async fn update_network(
    User(control): User,
    Path(id): Path<String>,
    Body(update): Body<NetworkUpdate>,
) -> Result<StatusCode> {
    control.sandboxes.set_outbound(&id, update.into_request()?).await?;
    Ok(StatusCode::NO_CONTENT)
}
