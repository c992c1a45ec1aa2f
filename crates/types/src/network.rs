//! The addresses that every guest has, and what it may reach.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

/// Every guest has the same addresses, so that a restore reconfigures nothing.
pub const GUEST_ADDRESS: Ipv4Addr = Ipv4Addr::new(169, 254, 0, 21);
/// The host's end of the tap: the guest's router and resolver.
pub const GATEWAY_ADDRESS: Ipv4Addr = Ipv4Addr::new(169, 254, 0, 22);
pub const PREFIX_LENGTH: u8 = 30;
pub const GUEST_MAC: [u8; 6] = [0x02, 0xae, 0, 0, 0, 0x15];
pub const GATEWAY_MAC: [u8; 6] = [0x02, 0xae, 0, 0, 0, 0x16];
/// Where a guest that has volumes finds NFS and its mount protocol, on the gateway's address.
pub const VOLUME_PORT: u16 = 2049;
/// The tap's name inside a sandbox's namespace.
pub const TAP_NAME: &str = "tap0";

/// Before the domain of a header rule, it lets the headers travel unencrypted.
pub const PLAIN_HTTP: &str = "http://";

/// [`GUEST_MAC`] as text.
pub fn guest_mac() -> String {
    GUEST_MAC.map(|byte| format!("{byte:02x}")).join(":")
}

/// Where a guest may connect. Allowing beats denying, and the default is to allow.
/// Nothing here opens the host, a private range or another sandbox.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Egress {
    pub allow: Vec<IpNet>,
    /// In lower case: a name, or `*.` and a name for everything under it.
    pub allow_domains: Vec<String>,
    pub deny: Vec<IpNet>,
    /// Headers to set on HTTPS requests, by domain, or on plain ones, by [`PLAIN_HTTP`] and the
    /// domain. They allow nothing.
    pub headers: BTreeMap<String, Vec<(String, String)>>,
    /// The operator's package mirrors are closed to it too, which no other field does.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub hides_mirrors: bool,
    /// The policy of the guest's team. A connection must pass that too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub within: Option<Box<Egress>>,
}

impl Egress {
    /// Nothing may leave.
    pub fn sealed() -> Self {
        Self { hides_mirrors: true, ..Self::closed() }
    }

    /// Nothing may leave but for the package mirrors.
    pub fn closed() -> Self {
        Self { deny: vec![IpNet::default()], ..Self::default() }
    }
}
