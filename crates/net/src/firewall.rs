//! The rules inside a sandbox's namespace, which carry its own policy.

use std::io;
use std::net::SocketAddrV4;

use aenv_types::history::{MOST_REFUSED, Refused, RefusedKind};
use aenv_types::network::{GATEWAY_ADDRESS, GUEST_ADDRESS, TAP_NAME};
use rustix::net::{self, AddressFamily, SendFlags, SocketFlags, SocketType, ipproto};

use crate::namespace::Namespace;
use crate::netlink::Socket;
use crate::nft::Address::{Destination, Source};
use crate::nft::Side::{In, Out};
use crate::nft::{Batch, Hook, Rule, State, rule};
use crate::policy::{HTTP, HTTPS, Policy};
use crate::ranges::Ranges;
use crate::veth::UPLINK;
use crate::{proxy, relay};

const TABLE: &str = "aenv";
/// Each connection to the outside takes an entry in a table that the whole host shares.
const MOST_CONNECTIONS: u32 = 4096;
/// A closed connection keeps its entry for two more minutes, so their rate is bounded too.
const NEW_CONNECTIONS_A_SECOND: u64 = 500;

#[derive(Debug)]
pub struct Firewall {
    /// Kept open, as closing one after a change can wait for the kernel to free the old rules.
    netfilter: Socket,
    mirrors: Vec<SocketAddrV4>,
}

impl Firewall {
    /// Installs the rules in this thread's namespace.
    pub fn install(policy: &Policy, mirrors: Vec<SocketAddrV4>) -> io::Result<Firewall> {
        Firewall::build(Batch::new(TABLE), policy, mirrors)
    }

    /// Replaces an earlier server's rules there, with no moment between the two.
    pub fn reinstall(policy: &Policy, mirrors: Vec<SocketAddrV4>) -> io::Result<Firewall> {
        Firewall::build(Batch::deleting(TABLE), policy, mirrors)
    }

    fn build(mut batch: Batch, policy: &Policy, mirrors: Vec<SocketAddrV4>) -> io::Result<Self> {
        batch.add_table();
        batch.notes(u32::try_from(MOST_REFUSED).unwrap_or(u32::MAX));
        batch.refusal([from_guest().tcp_first().note(), from_guest().udp().note()]);
        batch.chain("egress", None, refusals(policy));
        // `close_host` fills this, and every new connection to the outside passes through it.
        batch.chain("host", None, []);
        let limits = [
            rule().jump("host"),
            rule().faster_than(NEW_CONNECTIONS_A_SECOND, MOST_CONNECTIONS).drop(),
            rule().open_over(MOST_CONNECTIONS).refuse(),
        ];
        batch.chain("ration", None, limits);
        let ration = || rule().interface(Out, UPLINK).opening().jump("ration");
        batch.chain("divert", Some(Hook::DestinationNat), diversions(policy, &mirrors));
        let spoofed = from_guest().not_at(Source, GUEST_ADDRESS).drop();
        batch.chain("arrival", Some(Hook::Arrival), [spoofed]);
        let forward = [
            rule().jump("egress"),
            rule().state(State::Known).accept(),
            // A connection from before a pause, which would otherwise hang.
            rule().tcp_midstream().refuse(),
            ration(),
            from_guest().interface(Out, UPLINK).state(State::New).accept(),
            rule().refuse(),
        ];
        batch.chain("forward", Some(Hook::Forward), forward);
        let input = [
            from_guest().at(Destination, GATEWAY_ADDRESS).accept(),
            rule().state(State::Known).accept(),
            // Resetting the far end for a late segment would also end a healthy connection.
            rule().state(State::Invalid).drop(),
            rule().refuse(),
        ];
        batch.chain("input", Some(Hook::Input), input);
        let node = rustix::process::geteuid().as_raw();
        let output = [
            rule().interface(Out, TAP_NAME).accept(),
            ration(),
            // The VMM lives here too, under another user, and has no business outside.
            rule().interface(Out, UPLINK).socket_owner(node).accept(),
            rule().state(State::New).refuse(),
        ];
        batch.chain("output", Some(Hook::Output), output);
        let masquerade = rule().interface(Out, UPLINK).masquerade();
        batch.chain("postrouting", Some(Hook::SourceNat), [masquerade]);

        let mut netfilter = Socket::netfilter()?;
        batch.commit(&mut netfilter)?;
        Ok(Firewall { netfilter, mirrors })
    }

    /// Replaces the policy between one packet and the next, for open connections too.
    pub fn apply(&mut self, policy: &Policy) -> io::Result<()> {
        let mut batch = Batch::new(TABLE);
        batch.replace("egress", refusals(policy));
        batch.replace("divert", diversions(policy, &self.mirrors));
        batch.commit(&mut self.netfilter)
    }

    /// Refuses new connections to `addresses`, which replace those of an earlier call.
    pub fn close_host(&mut self, addresses: &Ranges) -> io::Result<()> {
        let mut batch = Batch::new(TABLE);
        batch.replace("host", [rule().within(Destination, addresses).refuse()]);
        batch.commit(&mut self.netfilter)
    }

    pub fn refused(&mut self) -> io::Result<Vec<Refused>> {
        let notes = self.netfilter.notes(TABLE)?.into_iter().map(|note| Refused {
            at: aenv_types::now() - note.age,
            kind: if note.protocol == 6 { RefusedKind::Tcp } else { RefusedKind::Udp },
            to: note.to.to_string(),
        });
        Ok(notes.collect())
    }

    /// Resets the forwarded connections that `policy` has stopped, so that no reader waits on one.
    ///
    /// A reset needs a sequence number that only the guest knows. A stray SYN makes the guest
    /// state it (RFC 5961), and the rules answer that packet with the reset.
    pub fn cut(&mut self, namespace: &Namespace, policy: &Policy) -> io::Result<()> {
        let mut flows = self.netfilter.flows_from(GUEST_ADDRESS)?;
        flows.retain(|f| f.responder != GATEWAY_ADDRESS && !policy.reaches(None, f.responder));
        let raw = namespace.enter(|| {
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            Ok(net::socket_with(AddressFamily::INET, SocketType::RAW, flags, Some(ipproto::RAW))?)
        })?;
        for flow in flows {
            self.netfilter.forget(&flow)?;
            if flow.tcp {
                let packet = syn(flow.destination, flow.source);
                // If this is lost, the guest's next packet draws the reset.
                let _ = net::sendto(&raw, &packet, SendFlags::empty(), &flow.source);
            }
        }
        Ok(())
    }
}

fn from_guest() -> Rule {
    rule().interface(In, TAP_NAME)
}

fn refusals(policy: &Policy) -> [Rule; 2] {
    let replies = rule().interface(In, UPLINK).state(State::Established);
    [
        from_guest().within(Destination, &policy.refused).refuse(),
        replies.within(Source, &policy.refused).refuse(),
    ]
}

fn diversions(policy: &Policy, mirrors: &[SocketAddrV4]) -> Vec<Rule> {
    let to_relay = mirrors.iter().filter(|_| !policy.hides_mirrors).map(|mirror| {
        from_guest().tcp_port(mirror.port()).at(Destination, *mirror.ip()).redirect(relay::PORT)
    });
    let to_proxy = [HTTP, HTTPS].map(|port| {
        from_guest().tcp_port(port).within(Destination, &policy.diverted).redirect(proxy::PORT)
    });
    to_relay.chain(to_proxy).collect()
}

/// The kernel fills in the IP header's length and checksum.
fn syn(from: SocketAddrV4, to: SocketAddrV4) -> Vec<u8> {
    let addresses = [from.ip().octets(), to.ip().octets()].concat();
    let mut tcp = [0; 20];
    tcp[..2].copy_from_slice(&from.port().to_be_bytes());
    tcp[2..4].copy_from_slice(&to.port().to_be_bytes());
    tcp[12..14].copy_from_slice(&[5 << 4, 0x02]);
    let covered = [&addresses[..], &[0, 6, 0, 20], &tcp].concat();
    let sum = covered.chunks(2).fold(0_u16, |sum, word| {
        let (sum, carry) = sum.overflowing_add(u16::from_be_bytes([word[0], word[1]]));
        sum + u16::from(carry)
    });
    tcp[16..18].copy_from_slice(&(!sum).to_be_bytes());
    [&[0x45, 0, 0, 0, 0, 0, 0, 0, 64, 6, 0, 0], &addresses[..], &tcp].concat()
}
