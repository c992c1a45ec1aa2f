//! A link's number on the host, and the names and addresses that follow from it.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;

/// The veths' addresses, clear of where clouds and Kubernetes put metadata, DNS and time.
pub const BLOCK: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(169, 254, 192, 0), 18);
/// The number of slots. It leaves the top of the block alone, which RFC 3927 reserves.
pub const COUNT: u32 = 8000;
/// Starts the name of the host's end of every veth, whichever server made it.
pub const PREFIX: &str = "aenv";
/// The first VMM's user id, far above the ids of people, services and subordinate ranges.
const FIRST_UID: u32 = 0x7ae0_0000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Slot(pub u32);

impl Slot {
    /// The kernel keeps names unique, so to hold this name is to hold the slot.
    pub fn interface(self) -> String {
        format!("{PREFIX}{}", self.0)
    }

    pub fn of_interface(name: &str) -> Option<Slot> {
        name.strip_prefix(PREFIX)?.parse().ok().filter(|number| *number < COUNT).map(Slot)
    }

    pub fn uid(self) -> u32 {
        FIRST_UID + self.0
    }

    pub fn host_address(self) -> Ipv4Addr {
        Ipv4Addr::from(u32::from(BLOCK.network()) + 2 * self.0)
    }

    pub fn namespace_address(self) -> Ipv4Addr {
        Ipv4Addr::from(u32::from(self.host_address()) + 1)
    }
}

pub fn mac(address: Ipv4Addr) -> [u8; 6] {
    let [a, b, c, d] = address.octets();
    [0x02, 0xae, a, b, c, d]
}
