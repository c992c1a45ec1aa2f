//! Getting past another firewall's default of dropping forwarded packets.
//!
//! A packet must be accepted by every table, so no rule in ours can overrule Docker's or ufw's.

use std::fs;
use std::io;

use crate::netlink::Socket;
use crate::nft::{Batch, IPV4, Side, rule};
use crate::slot::PREFIX;

const TABLE: &str = "filter";
const CHAIN: &str = "FORWARD";

/// Lets sandboxes through iptables, and returns a warning for each firewall that it cannot open.
pub fn admit(netfilter: &mut Socket, owner: &str) -> io::Result<Vec<String>> {
    let advice = format!(
        "sandboxes reach the internet only if it accepts packets from and to the interfaces {PREFIX}*"
    );
    let mut warnings = Vec::new();
    for chain in netfilter.forward_chains()? {
        let (table, name) = (chain.table.as_str(), chain.name.as_str());
        if (chain.family, table, name) == (IPV4, TABLE, CHAIN) {
            if chain.drops_by_default && netfilter.commented(TABLE, CHAIN, owner)?.is_empty() {
                // Last, so that the operator's own rules still apply, and in the form that
                // iptables writes, or it would refuse to read its table.
                let accept = |side| rule().interface_prefix(side, PREFIX).count().accept();
                let mut batch = Batch::new(TABLE);
                batch.append(CHAIN, [Side::In, Side::Out].map(|side| accept(side).comment(owner)));
                batch.commit(netfilter)?;
            }
        } else if chain.drops_by_default || table == "firewalld" {
            warnings.push(format!("the nftables table {table} filters forwarding: {advice}"));
        }
    }
    let legacy = fs::read_to_string("/proc/thread-self/net/ip_tables_names").unwrap_or_default();
    if legacy.lines().any(|table| table == TABLE) {
        warnings.push(format!("iptables-legacy is in use: {advice}"));
    }
    Ok(warnings)
}

pub fn withdraw(netfilter: &mut Socket, owner: &str) -> io::Result<()> {
    let mut batch = Batch::new(TABLE);
    for handle in netfilter.commented(TABLE, CHAIN, owner)? {
        batch.delete_rule(CHAIN, handle);
    }
    batch.commit(netfilter)
}
