//! The addresses that no sandbox's policy can open.

use std::net::Ipv4Addr;
use std::{env, io};

use aenv_types::network::{GATEWAY_ADDRESS, PREFIX_LENGTH};
use ipnet::{IpNet, Ipv4Net};

use crate::netlink::Socket;
use crate::ranges::Ranges;
use crate::slot;

/// These ranges are closed unless the operator opens them.
const PRIVATE: [Ipv4Net; 10] = [
    net([10, 0, 0, 0], 8),
    // The default range of services on Google Kubernetes Engine.
    net([34, 118, 224, 0], 20),
    net([100, 64, 0, 0], 10),
    // Azure's platform services, on an address that looks public.
    net([168, 63, 129, 16], 32),
    net([169, 254, 0, 0], 16),
    net([172, 16, 0, 0], 12),
    net([192, 0, 0, 0], 24),
    net([192, 168, 0, 0], 16),
    net([198, 18, 0, 0], 15),
    net([240, 0, 0, 0], 4),
];

/// These ranges are always closed: they are not routable, or are the sandboxes' own.
const NEVER: [Ipv4Net; 6] = [
    net([0, 0, 0, 0], 8),
    net([127, 0, 0, 0], 8),
    net([224, 0, 0, 0], 4),
    net([255, 255, 255, 255], 32),
    Ipv4Net::new_assert(GATEWAY_ADDRESS, PREFIX_LENGTH),
    slot::BLOCK,
];

const fn net([a, b, c, d]: [u8; 4], prefix_length: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::new(a, b, c, d), prefix_length)
}

#[derive(Clone, Debug)]
pub struct Bans {
    pub banned: Ranges,
    /// The ranges that the operator has opened, even if they are private or the host's own.
    pub open: Ranges,
}

impl Bans {
    /// Where an open range and a closed one overlap, the narrower holds.
    pub fn new(open_ranges: &[IpNet], closed_ranges: &[IpNet]) -> Bans {
        let never = Ranges::of(NEVER);
        let opened = |range: &IpNet| {
            let inside =
                Vec::from_iter(closed_ranges.iter().copied().filter(|it| range.contains(it)));
            Ranges::of_ipv4(&[*range]).without(&Ranges::of_ipv4(&inside))
        };
        let open = open_ranges.iter().fold(Ranges::default(), |all, it| all.with(&opened(it)));
        let closed = Ranges::of(PRIVATE).with(&Ranges::of_ipv4(closed_ranges));
        let open = open.without(&never);
        Bans { banned: closed.with(&never).without(&open), open }
    }

    /// Also closes the addresses of this thread's namespace, and the services of its Kubernetes
    /// cluster. Each sandbox's own rules then protect the host while the host's are being reloaded.
    pub fn of_host(open_ranges: &[IpNet], closed_ranges: &[IpNet]) -> io::Result<Bans> {
        let Bans { banned, open } = Bans::new(open_ranges, closed_ranges);
        let api = env::var("KUBERNETES_SERVICE_HOST").ok().and_then(|it| it.parse().ok());
        let own = host_addresses()?.into_iter().chain(api).map(Ipv4Net::from);
        let own = Ranges::of(own.chain(api.map(service_range)));
        Ok(Bans { banned: banned.with(&own.without(&open)), open })
    }

    pub fn can_open(range: IpNet) -> bool {
        !Bans::new(&[range], &[]).open.is_empty()
    }
}

/// The IPv4 addresses of this thread's namespace.
pub fn host_addresses() -> io::Result<Vec<Ipv4Addr>> {
    Socket::route()?.addresses()
}

/// Kubernetes gives its API the first address of the services' range, and does not tell a pod that
/// range's size. So this is the widest that may begin there, up to the /12 that clusters allow.
fn service_range(api: Ipv4Addr) -> Ipv4Net {
    let start = u32::from(api).saturating_sub(1);
    let length = (12..32).find(|length| start << length == 0).unwrap_or(32);
    Ipv4Net::new_assert(start.into(), length)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clusters_services_are_closed_and_the_narrower_of_two_ranges_holds() {
        for (api, range) in [("34.118.224.1", "34.118.224.0/19"), ("11.0.0.1", "11.0.0.0/12")] {
            assert_eq!(service_range(api.parse().unwrap()).to_string(), range);
        }
        let nets = |texts: [&str; 2]| texts.map(|text| text.parse().unwrap());
        let bans = Bans::new(
            &nets(["10.0.0.0/8", "203.0.113.7/32"]),
            &nets(["10.1.0.0/16", "203.0.113.0/24"]),
        );
        let is_closed = |address: &str| bans.banned.contains(address.parse().unwrap());
        assert!(["34.118.239.255", "10.1.0.1", "203.0.113.8"].into_iter().all(is_closed));
        assert!(!["34.118.240.0", "10.2.0.1", "203.0.113.7"].into_iter().any(is_closed));
    }
}
