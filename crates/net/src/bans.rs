//! The addresses that no sandbox's policy can open.

use std::net::Ipv4Addr;

use aenv_types::network::{GATEWAY_ADDRESS, PREFIX_LENGTH};
use ipnet::{IpNet, Ipv4Net};

use crate::ranges::Ranges;
use crate::slot;

/// These ranges are closed unless the operator opens them.
const PRIVATE: [Ipv4Net; 9] = [
    net([10, 0, 0, 0], 8),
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
    pub fn new(open_ranges: &[IpNet]) -> Bans {
        let never = Ranges::of(NEVER);
        let open = Ranges::of_ipv4(open_ranges).without(&never);
        Bans { banned: Ranges::of(PRIVATE).with(&never).without(&open), open }
    }

    pub fn can_open(range: IpNet) -> bool {
        !Bans::new(&[range]).open.is_empty()
    }
}
