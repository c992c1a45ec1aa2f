//! A server's table on the host: NAT, and the bans that hold for all of its sandboxes.
//!
//! The egress proxy connects from inside a sandbox's namespace, so these rules bind it too.

use crate::bans::Bans;
use crate::nft::Address::{Destination, Dialled, Source};
use crate::nft::Side::{In, Out};
use crate::nft::{Batch, Hook, State, rule};
use crate::ranges::Ranges;
use crate::slot;

pub fn build(table: &str, group: u32, bans: &Bans) -> Batch {
    let from_sandbox = || rule().interface_group(In, group);
    let to_sandbox = || rule().interface_group(Out, group);
    let mut batch = Batch::deleting(table);
    batch.add_table();
    batch.refusal([]);
    let outbound = [
        // NAT skips such a packet, so it would leave with a link-local source.
        rule().state(State::Invalid).drop(),
        rule().interface_prefix(Out, slot::PREFIX).refuse(),
        rule().clamp_segment_size(),
        // By the address dialled, so that a port which Docker publishes on it is open too.
        rule().within(Dialled, &bans.open).accept(),
        rule().destination_translated().refuse(),
        rule().within(Destination, &bans.banned).refuse(),
        rule().accept(),
    ];
    batch.chain("outbound", None, outbound);
    let inbound = [rule().clamp_segment_size(), rule().state(State::Known).accept(), rule().drop()];
    batch.chain("inbound", None, inbound);
    let forward = [from_sandbox().jump("outbound"), to_sandbox().jump("inbound")];
    batch.chain("forward", Some(Hook::Forward), forward);
    let input = [from_sandbox().within(Dialled, &bans.open).accept(), from_sandbox().refuse()];
    batch.chain("input", Some(Hook::Input), input);
    let sandboxes = Ranges::of([slot::BLOCK]);
    let postrouting = [from_sandbox().within(Source, &sandboxes).masquerade()];
    batch.chain("postrouting", Some(Hook::SourceNat), postrouting);
    batch
}
