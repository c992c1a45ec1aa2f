//! Turning the lists that a user gives into a policy.

use std::net::{IpAddr, Ipv4Addr};

use aenv_types::Refusal;
use aenv_types::e2b::NetworkUpdate;
use aenv_types::network::{Egress, PLAIN_HTTP};
use aenv_types::sandbox::Outbound;
use http::{HeaderName, HeaderValue};
use ipnet::IpNet;

use crate::Result;

const MOST_ENTRIES: usize = 1000;
/// These frame a request or say where it goes, and are the proxy's to set.
const RESERVED_HEADERS: [&str; 5] =
    ["host", "content-length", "transfer-encoding", "connection", "upgrade"];

pub(crate) fn check(update: NetworkUpdate) -> Result<Outbound> {
    if update.egress_proxy.is_some() {
        return Err(Refusal::unsupported("egressProxy", "route the host's own traffic instead"));
    }
    let NetworkUpdate { allow_internet_access: internet, dns_servers, .. } = update;
    let (allow, deny) = (update.allow_out.unwrap_or_default(), update.deny_out.unwrap_or_default());
    let headers = Vec::from_iter(update.rules.into_iter().flatten().map(|(domain, rules)| {
        let transforms = rules.into_iter().flat_map(|rule| rule.transform);
        (domain, Vec::from_iter(transforms.flat_map(|it| it.headers)))
    }));
    let servers = dns_servers.as_deref().unwrap_or_default();
    let header_count: usize = headers.iter().map(|(_, headers)| headers.len().max(1)).sum();
    if allow.len() + deny.len() + servers.len() + header_count > MOST_ENTRIES {
        let message = format!("a network policy may have {MOST_ENTRIES} entries at most");
        return Err(Refusal::invalid(message));
    }
    let mut egress = if internet == Some(false) { Egress::closed() } else { Egress::default() };
    egress.hides_mirrors = update.allow_mirrors == Some(false);
    for entry in &deny {
        let refusal =
            || Refusal::invalid(format!("cannot deny {entry:?}: it is not an address or a range"));
        egress.deny.push(range(entry).ok_or_else(refusal)?);
    }
    for entry in &allow {
        match range(entry) {
            Some(range) => egress.allow.push(range),
            None => egress.allow_domains.push(domain(entry)?),
        }
    }
    let by_domain = !egress.allow_domains.is_empty();
    if by_domain && !egress.deny.contains(&IpNet::default()) {
        return Err(Refusal::invalid("allowing a domain has no effect unless 0.0.0.0/0 is denied"));
    }
    for server in servers {
        let refusal =
            |_| Refusal::invalid(format!("the DNS server {server:?} is not an IPv4 address"));
        let address: Ipv4Addr = server.parse().map_err(refusal)?;
        egress.allow.extend(by_domain.then(|| IpNet::from(IpAddr::from(address))));
    }
    for (name, headers) in headers {
        headers.iter().try_for_each(|(name, value)| header(name, value))?;
        let key = match name.strip_prefix(PLAIN_HTTP) {
            Some(name) => format!("{PLAIN_HTTP}{}", domain(name)?),
            None => domain(&name)?,
        };
        egress.headers.entry(key).or_default().extend(headers);
    }
    Ok(Outbound { internet, allow, deny, dns_servers, egress })
}

fn range(text: &str) -> Option<IpNet> {
    let range = text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from));
    range.as_ref().map(IpNet::trunc)
}

fn domain(text: &str) -> Result<String> {
    let lower = text.trim_end_matches('.').to_ascii_lowercase();
    let name = lower.strip_prefix("*.").unwrap_or(&lower);
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
    };
    // One that ends in a number is a mistyped address.
    let is_numeric =
        name.rsplit('.').next().is_some_and(|last| last.chars().all(|c| c.is_ascii_digit()));
    if name.len() > 253 || is_numeric || !name.split('.').all(is_label) {
        let message = format!("{text:?} is not an address, a range, a domain or `*.` and a domain");
        return Err(Refusal::invalid(message));
    }
    Ok(lower)
}

fn header(name: &str, value: &str) -> Result<()> {
    let parsed =
        HeaderName::try_from(name).ok().filter(|name| !RESERVED_HEADERS.contains(&name.as_str()));
    if parsed.is_none() {
        return Err(Refusal::invalid(format!("the header {name:?} cannot be injected")));
    }
    if HeaderValue::try_from(value).is_err() {
        let message = format!("the value of the header {name} has a control character");
        return Err(Refusal::invalid(message));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn check(allow: &[&str], deny: &[&str]) -> Result<Egress> {
        let list = |entries: &[&str]| entries.iter().map(|&entry| entry.to_owned()).collect();
        let request = NetworkUpdate {
            allow_out: Some(list(allow)),
            deny_out: Some(list(deny)),
            ..Default::default()
        };
        super::check(request).map(|outbound| outbound.egress)
    }

    #[test]
    fn entries_are_sorted_into_ranges_and_domains() {
        let egress =
            check(&["203.0.113.9", "198.51.100.7/24", "*.Example.COM."], &["0.0.0.0/0"]).unwrap();
        assert_eq!(
            egress.allow,
            ["203.0.113.9/32".parse().unwrap(), "198.51.100.0/24".parse().unwrap()]
        );
        assert_eq!(egress.allow_domains, ["*.example.com"]);
    }

    #[test]
    fn a_policy_that_cannot_mean_what_it_says_is_refused() {
        assert!(check(&["example.com"], &[]).is_err());
        assert!(check(&[], &["example.com"]).is_err());
        for entry in ["*", "a.*.com", "203.0.113.256", "203.0.113.0/33", "https://example.com", ""]
        {
            assert!(check(&[entry], &["0.0.0.0/0"]).is_err(), "{entry}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn an_accepted_domain_has_only_the_characters_of_one(text in r"[a-cA-C0-2*./:_ é-]{0,12}") {
            if let Ok(domain) = domain(&text) {
                let name = domain.strip_prefix("*.").unwrap_or(&domain);
                prop_assert!(!name.is_empty() && name.chars().all(|c| "abc012._-".contains(c)));
            }
        }
    }
}
