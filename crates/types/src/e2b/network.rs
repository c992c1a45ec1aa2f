//! A sandbox's network settings.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use crate::sandbox::{Ingress, Settings};

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Network {
    pub allow_public_traffic: Option<bool>,
    pub expose_localhost_ports: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mask_request_host: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub https_ports: Option<Vec<u16>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow_out: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deny_out: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dns_servers: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rules: Option<BTreeMap<String, Vec<Rule>>>,
    /// False closes the operator's package mirrors, which the other fields leave open.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow_mirrors: Option<bool>,
    /// aenv does not support this, and refuses it.
    #[serde(skip_serializing)]
    pub egress_proxy: Option<Value>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    pub transform: Option<Transform>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Transform {
    #[serde(default)]
    pub headers: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct NetworkUpdate {
    pub allow_out: Option<Vec<String>>,
    pub deny_out: Option<Vec<String>>,
    pub dns_servers: Option<Vec<String>>,
    pub rules: Option<BTreeMap<String, Vec<Rule>>>,
    pub allow_mirrors: Option<bool>,
    /// aenv does not support this, and refuses it.
    pub egress_proxy: Option<Value>,
    #[serde(rename = "allow_internet_access")]
    pub allow_internet_access: Option<bool>,
}

impl Network {
    /// Parts the settings for inbound traffic from the policy for outbound traffic.
    pub fn split(self, allow_internet_access: Option<bool>) -> (Ingress, NetworkUpdate) {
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
        (ingress, outbound)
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
