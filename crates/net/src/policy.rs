//! An [`Egress`] checked, and worked out into the questions that firewall, resolver and proxy ask.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use aenv_types::network::{Egress, PLAIN_HTTP};
use http::header::{self, HeaderMap, HeaderName, HeaderValue};

use crate::bans::Bans;
use crate::ranges::Ranges;

pub const HTTP: u16 = 80;
pub const HTTPS: u16 = 443;
/// To set one of these would let a request's body be read as another request.
const FRAMING: [HeaderName; 4] =
    [header::CONNECTION, header::CONTENT_LENGTH, header::TRANSFER_ENCODING, header::UPGRADE];
const MAX_HEADERS: usize = 64;

/// Why a policy is refused. No message shows a header's value, which is usually a secret.
#[derive(Debug, thiserror::Error)]
pub enum InvalidEgress {
    #[error("{0:?} is neither a domain name nor `*.` and a domain name")]
    Domain(String),
    #[error("{name:?}, given for {domain}, is not a header name")]
    HeaderName { domain: String, name: String },
    #[error("the value of the header {name} for {domain} has a control character")]
    HeaderValue { domain: String, name: String },
    #[error("the header {name} cannot be set for {domain}: it controls the connection")]
    Framing { domain: String, name: String },
    #[error("more than {MAX_HEADERS} headers are given for {0}")]
    TooManyHeaders(String),
}

/// Tells whether a link would accept this policy, for use before there is a link.
pub fn check_egress(egress: &Egress) -> Result<(), InvalidEgress> {
    Policy::new(egress, &Bans::new(&[], &[])).map(drop)
}

#[derive(Debug, PartialEq)]
pub struct Policy {
    /// Where packets may not go.
    pub refused: Ranges,
    /// Where HTTP and HTTPS go through the proxy.
    pub diverted: Ranges,
    pub hides_mirrors: bool,
    /// What `refused` would be without `within`.
    own_refused: Ranges,
    banned: Ranges,
    domains: BTreeSet<String>,
    headers: BTreeMap<String, HeaderMap>,
    /// The internet is denied as a whole, so a query for an arbitrary name would be a way out.
    closed: bool,
    within: Option<Box<Policy>>,
}

impl Policy {
    pub fn open(bans: &Bans) -> Policy {
        Policy::new(&Egress::default(), bans).expect("the default has nothing to get wrong")
    }

    pub fn new(egress: &Egress, bans: &Bans) -> Result<Policy, InvalidEgress> {
        let domains: BTreeSet<String> =
            egress.allow_domains.iter().map(|domain| pattern(domain)).collect::<Result<_, _>>()?;
        let mut headers = BTreeMap::new();
        for (domain, list) in egress.headers.iter() {
            let domain = match domain.strip_prefix(PLAIN_HTTP) {
                Some(domain) => format!("{PLAIN_HTTP}{}", pattern(domain)?),
                None => pattern(domain)?,
            };
            if !list.is_empty() {
                let map = header_map(&domain, list)?;
                headers.entry(domain).or_insert_with(HeaderMap::new).extend(map);
            }
        }

        let deny = Ranges::of_ipv4(&egress.deny);
        let denied = deny.without(&Ranges::of_ipv4(&egress.allow));
        let mut refused = denied.with(&bans.banned);
        let unbanned = denied.without(&bans.banned);
        let mut diverted = if domains.is_empty() { Ranges::default() } else { unbanned.clone() };
        if !headers.is_empty() {
            diverted = diverted.with(&refused.rest());
        }
        let internet = bans.banned.with(&bans.open).rest();
        let closed = internet.without(&deny).is_empty() && !unbanned.is_empty();
        let within = egress.within.as_deref().map(|outer| Policy::new(outer, bans)).transpose()?;
        let own_refused = refused.clone();
        if let Some(outer) = &within {
            (refused, diverted) = (refused.with(&outer.refused), diverted.with(&outer.diverted));
        }
        Ok(Policy {
            refused,
            diverted,
            hides_mirrors: egress.hides_mirrors,
            own_refused,
            banned: bans.banned.clone(),
            domains,
            headers,
            closed,
            within: within.map(Box::new),
        })
    }

    /// Whether a connection to `address` may exist. `name` is what the node itself resolved to it.
    pub fn reaches(&self, name: Option<&str>, address: Ipv4Addr) -> bool {
        let own = match name {
            Some(name) if self.lists(name) => !self.banned.contains(address),
            _ => !self.own_refused.contains(address),
        };
        own && self.within.as_ref().is_none_or(|outer| outer.reaches(name, address))
    }

    /// Whether a domain rule lets a connection to `name` through even if its address is refused.
    pub fn allows(&self, name: &str) -> bool {
        let by_outer = self.within.as_ref().is_some_and(|outer| outer.allows(name));
        (self.lists(name) || by_outer) && self.resolves(name)
    }

    fn lists(&self, name: &str) -> bool {
        patterns(name).any(|pattern| self.domains.contains(&pattern))
    }

    /// Whether a query for this name may leave the node.
    pub fn resolves(&self, name: &str) -> bool {
        // A rule's exact name is not the guest's to choose, and may lead to an allowed address.
        let has_headers = |scheme| self.headers.contains_key(&format!("{scheme}{name}"));
        let has_rule =
            || (has_headers("") || has_headers(PLAIN_HTTP)) && !self.own_refused.rest().is_empty();
        (!self.closed || self.lists(name) || has_rule())
            && self.within.as_ref().is_none_or(|outer| outer.resolves(name))
    }

    /// The headers of the most specific rule for `name`. The guest chooses the port, so a request
    /// without TLS gets only the headers of a rule that was written for plain HTTP.
    pub fn headers(&self, name: &str, port: u16) -> Option<&HeaderMap> {
        let scheme = if port == HTTPS { "" } else { PLAIN_HTTP };
        patterns(name).find_map(|pattern| self.headers.get(&format!("{scheme}{pattern}")))
    }
}

/// A host name in the form that rules are matched against: lower case, with no final dot.
pub fn host_name(text: &str) -> Option<String> {
    let name = text.strip_suffix('.').unwrap_or(text);
    let label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    let valid = name.len() <= 253 && name.split('.').all(label);
    (valid && name.parse::<Ipv4Addr>().is_err()).then(|| name.to_ascii_lowercase())
}

fn pattern(text: &str) -> Result<String, InvalidEgress> {
    let pattern = match text.strip_prefix("*.") {
        Some(parent) => host_name(parent).map(|parent| format!("*.{parent}")),
        None => host_name(text),
    };
    pattern.ok_or_else(|| InvalidEgress::Domain(text.to_owned()))
}

/// Every pattern that covers a name, the most specific first.
fn patterns(name: &str) -> impl Iterator<Item = String> {
    let wildcards = name.match_indices('.').map(|(dot, _)| format!("*{}", &name[dot..]));
    std::iter::once(name.to_owned()).chain(wildcards)
}

fn header_map(domain: &str, list: &[(String, String)]) -> Result<HeaderMap, InvalidEgress> {
    if list.len() > MAX_HEADERS {
        return Err(InvalidEgress::TooManyHeaders(domain.to_owned()));
    }
    let mut map = HeaderMap::new();
    for (name, value) in list {
        let (domain, name) = (domain.to_owned(), name.clone());
        let Ok(parsed) = HeaderName::from_bytes(name.as_bytes()) else {
            return Err(InvalidEgress::HeaderName { domain, name });
        };
        if FRAMING.contains(&parsed) {
            return Err(InvalidEgress::Framing { domain, name });
        }
        let Ok(mut value) = HeaderValue::from_bytes(value.as_bytes()) else {
            return Err(InvalidEgress::HeaderValue { domain, name });
        };
        value.set_sensitive(true);
        map.insert(parsed, value);
    }
    Ok(map)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn only(domain: &str) -> Egress {
        Egress { allow_domains: vec![domain.into()], ..Egress::closed() }
    }

    #[test]
    fn a_policy_within_another_passes_only_what_both_do() {
        let address = Ipv4Addr::new(203, 0, 113, 1);
        let net = || vec![ipnet::IpNet::from(std::net::IpAddr::from(address))];
        let rule = BTreeMap::from([("a.test".into(), vec![("x".into(), "y".into())])]);
        let all = [
            Egress::default(),
            Egress::closed(),
            only("a.test"),
            only("*.test"),
            only("b.test"),
            Egress { allow: net(), ..Egress::closed() },
            Egress { deny: net(), ..Egress::default() },
            Egress { headers: rule, ..Egress::default() },
        ];
        let policy = |egress: &Egress| Policy::new(egress, &Bans::new(&[], &[])).unwrap();
        assert!(policy(&all[0]).reaches(None, address));
        for (own, outer) in all.iter().flat_map(|own| all.iter().map(move |outer| (own, outer))) {
            let both = policy(&Egress { within: Some(outer.clone().into()), ..own.clone() });
            let each = [policy(own), policy(outer)];
            for name in [None, Some("a.test"), Some("b.test")] {
                let reached = each.iter().all(|policy| policy.reaches(name, address));
                assert_eq!(both.reaches(name, address), reached, "{own:?} {outer:?} {name:?}");
                let Some(name) = name else {
                    assert_eq!(both.refused.contains(address), !reached);
                    continue;
                };
                let resolved = each.iter().all(|policy| policy.resolves(name));
                assert_eq!(both.resolves(name), resolved);
                assert!(resolved || !both.allows(name), "the proxy would look {name} up");
                if reached && resolved && both.refused.contains(address) {
                    assert!(both.allows(name) && both.diverted.contains(address));
                }
            }
        }
    }
}
