//! Getting past another firewall's default of refusing packets.
//!
//! A packet must be accepted by every table, so no rule in ours can overrule Docker's or ufw's.

use std::fs;
use std::io;

use crate::netlink::Socket;
use crate::nft::{BaseChain, Batch, Hook, IPV4, Side, rule};
use crate::slot::PREFIX;

const TABLE: &str = "filter";
const FORWARD: &str = "FORWARD";
const INPUT: &str = "INPUT";

/// Lets sandboxes through iptables, and returns a warning for each firewall that it cannot open.
/// With `to_host` they may also pass `INPUT`, for the addresses that our own table opens.
pub fn admit(netfilter: &mut Socket, owner: &str, to_host: bool) -> io::Result<Vec<String>> {
    let advice = format!(
        "sandboxes reach the internet only if it accepts packets from and to the interfaces {PREFIX}*"
    );
    let mut warnings = Vec::new();
    for chain in netfilter.base_chains(Hook::Forward)? {
        let table = &chain.table;
        if is_iptables(&chain, FORWARD) {
            open(netfilter, &chain, &[Side::In, Side::Out], owner)?;
        } else if chain.drops_by_default || table == "firewalld" {
            warnings.push(format!("the nftables table {table} filters forwarding: {advice}"));
        }
    }
    if to_host {
        for chain in netfilter.base_chains(Hook::Input)?.iter().filter(|it| is_iptables(it, INPUT))
        {
            open(netfilter, chain, &[Side::In], owner)?;
        }
    }
    let legacy = fs::read_to_string("/proc/thread-self/net/ip_tables_names").unwrap_or_default();
    if legacy.lines().any(|table| table == TABLE) {
        warnings.push(format!("iptables-legacy is in use: {advice}"));
    }
    Ok(warnings)
}

fn is_iptables(chain: &BaseChain, name: &str) -> bool {
    (chain.family, chain.table.as_str(), chain.name.as_str()) == (IPV4, TABLE, name)
}

/// Accepts sandboxes' packets just before the chain refuses all that are left, so that the
/// operator's own rules still apply.
fn open(netfilter: &mut Socket, chain: &BaseChain, sides: &[Side], owner: &str) -> io::Result<()> {
    let rules = netfilter.rules(TABLE, &chain.name)?;
    let last = rules.iter().find(|rule| rule.refuses_all()).map(|rule| rule.handle);
    if rules.iter().any(|rule| rule.has_comment(owner))
        || !(chain.drops_by_default || last.is_some())
    {
        return Ok(());
    }
    // This is the form that iptables writes. With another, it would refuse to read its table.
    let accept = |&side| rule().interface_prefix(side, PREFIX).count().accept().comment(owner);
    let mut batch = Batch::new(TABLE);
    batch.insert(&chain.name, last, sides.iter().map(accept));
    batch.commit(netfilter)
}

pub fn withdraw(netfilter: &mut Socket, owner: &str) -> io::Result<()> {
    let mut batch = Batch::new(TABLE);
    for chain in [FORWARD, INPUT] {
        for rule in netfilter.rules(TABLE, chain)?.iter().filter(|rule| rule.has_comment(owner)) {
            batch.delete_rule(chain, rule.handle);
        }
    }
    batch.commit(netfilter)
}
