//! One rule: tests, then an action. Each step is a kernel expression working on register 1.

use std::net::Ipv4Addr;

use super::{ANONYMOUS, Batch, REFUSE, notes};
use crate::netlink::{Attributes, attributes};
use crate::ranges::Ranges;

const REGISTER: u32 = 1;
const NETWORK_HEADER: u32 = 1;
const TRANSPORT_HEADER: u32 = 2;
const INVERTED: u32 = 1;
const SYN: u8 = 0x02;
const FIN_SYN_RST_ACK: u8 = 0x17;

/// The interface that a packet comes in by, or goes out by.
#[derive(Clone, Copy, Debug)]
pub enum Side {
    In,
    Out,
}

#[derive(Clone, Copy, Debug)]
pub enum Address {
    Source,
    Destination,
    /// The connection's destination before any NAT in this namespace.
    Dialled,
}

#[derive(Clone, Copy, Debug)]
pub enum State {
    Invalid = 1,
    Established = 2,
    /// Established, or an error about a connection that is.
    Known = 2 | 4,
    New = 8,
}

#[derive(Clone, Debug)]
enum Step {
    Expression(&'static str, Attributes),
    Lookup(Ranges),
}

#[derive(Clone, Debug, Default)]
pub struct Rule {
    steps: Vec<Step>,
    comment: Option<String>,
}

pub fn rule() -> Rule {
    Rule::default()
}

/// The tests that a packet must pass.
impl Rule {
    pub fn interface(self, side: Side, name: &str) -> Rule {
        let mut padded = name.as_bytes().to_vec();
        padded.resize(libc::IFNAMSIZ, 0);
        self.meta(6 + side as u32).equals(&padded)
    }

    pub fn interface_prefix(self, side: Side, prefix: &str) -> Rule {
        self.meta(6 + side as u32).equals(prefix.as_bytes())
    }

    pub fn interface_group(self, side: Side, group: u32) -> Rule {
        self.meta(21 + side as u32).equals(&group.to_ne_bytes())
    }

    pub fn socket_owner(self, uid: u32) -> Rule {
        self.meta(10).equals(&uid.to_ne_bytes())
    }

    pub fn at(self, which: Address, address: Ipv4Addr) -> Rule {
        self.address(which).equals(&address.octets())
    }

    pub fn not_at(self, which: Address, address: Ipv4Addr) -> Rule {
        self.address(which).differs(&address.octets())
    }

    pub fn within(self, which: Address, ranges: &Ranges) -> Rule {
        let mut rule = self.address(which);
        rule.steps.push(Step::Lookup(ranges.clone()));
        rule
    }

    pub fn tcp(self) -> Rule {
        self.meta(16).equals(&[6])
    }

    pub fn udp(self) -> Rule {
        self.meta(16).equals(&[17])
    }

    pub fn tcp_port(self, port: u16) -> Rule {
        self.tcp().payload(TRANSPORT_HEADER, 2, 2).equals(&port.to_be_bytes())
    }

    pub fn tcp_first(self) -> Rule {
        self.tcp().payload(TRANSPORT_HEADER, 13, 1).mask(&[FIN_SYN_RST_ACK]).equals(&[SYN])
    }

    /// Any TCP segment but the first of a handshake.
    pub fn tcp_midstream(self) -> Rule {
        self.tcp().payload(TRANSPORT_HEADER, 13, 1).mask(&[FIN_SYN_RST_ACK]).differs(&[SYN])
    }

    pub fn state(self, state: State) -> Rule {
        self.connection_has(0, state as u32)
    }

    /// The packet that would add a connection to the table of tracked ones.
    pub fn opening(self) -> Rule {
        const CONFIRMED: u32 = 1 << 3;
        self.step("ct", register().number(2, 2)).mask(&CONFIRMED.to_ne_bytes()).equals(&[0; 4])
    }

    /// More than `count` of the connections that have passed this test are still open.
    pub fn open_over(self, count: u32) -> Rule {
        self.step("connlimit", attributes().number(1, count).number(2, INVERTED))
    }

    /// Packets come to this test faster than `rate` a second, after a first `burst` of them.
    pub fn faster_than(self, rate: u64, burst: u32) -> Rule {
        let per_second = attributes().bytes(1, &rate.to_be_bytes()).bytes(2, &1_u64.to_be_bytes());
        self.step("limit", per_second.number(3, burst).number(5, INVERTED))
    }

    pub fn destination_translated(self) -> Rule {
        self.connection_has(2, 1 << 5)
    }
}

/// The actions on a packet that has passed the tests.
impl Rule {
    pub fn accept(self) -> Rule {
        self.verdict(attributes().number(1, 1))
    }

    pub fn drop(self) -> Rule {
        self.verdict(attributes().number(1, 0))
    }

    pub fn jump(self, chain: &str) -> Rule {
        self.verdict(attributes().number(1, (-3_i32).cast_unsigned()).text(2, chain))
    }

    pub fn refuse(self) -> Rule {
        self.jump(REFUSE)
    }

    pub(super) fn reset(self) -> Rule {
        self.step("reject", attributes().number(1, 1))
    }

    pub(super) fn prohibited(self) -> Rule {
        self.step("reject", attributes().number(1, 0).bytes(2, &[13]))
    }

    pub fn masquerade(self) -> Rule {
        self.step("masq", attributes())
    }

    /// Redirects the packet to `port` on the address of the interface that it came in by.
    pub fn redirect(self, port: u16) -> Rule {
        self.step("immediate", register().nested(2, value(&port.to_be_bytes())))
            .step("redir", register())
    }

    /// Lowers the segment size that a handshake offers to what the route carries.
    pub fn clamp_segment_size(self) -> Rule {
        let to_network_order = register().number(2, REGISTER).number(3, 1).number(4, 2);
        let option = attributes().bytes(2, &[2]).number(3, 2).number(4, 2).number(6, 1);
        let handshake = self.tcp().payload(TRANSPORT_HEADER, 13, 1).mask(&[SYN]).differs(&[0]);
        handshake
            .step("rt", register().number(2, 3))
            .step("byteorder", to_network_order.number(5, 2))
            .step("exthdr", option.number(7, REGISTER))
    }

    /// Adds the destination's address, protocol and port to the table's notes.
    pub fn note(self) -> Rule {
        // The three 32-bit registers that register 1 begins with.
        let into = |word: u32| attributes().number(1, 8 + word);
        let add = attributes().text(1, notes::NAME).number(2, notes::ID).number(3, 0);
        self.address(Address::Destination)
            .step("meta", into(1).number(2, 16))
            .step("payload", into(2).number(2, TRANSPORT_HEADER).number(3, 2).number(4, 2))
            .step("dynset", add.number(4, REGISTER))
    }

    pub fn count(self) -> Rule {
        self.step("counter", attributes())
    }

    pub fn comment(self, text: &str) -> Rule {
        Rule { comment: Some(text.to_owned()), ..self }
    }
}

impl Rule {
    pub(super) fn can_match(&self) -> bool {
        !self.steps.iter().any(|step| matches!(step, Step::Lookup(ranges) if ranges.is_empty()))
    }

    pub(super) fn encode(self, head: Attributes, batch: &mut Batch) -> Attributes {
        let steps = self.steps.into_iter().fold(attributes(), |list, step| {
            let (name, data) = match step {
                Step::Expression(name, data) => (name, data),
                Step::Lookup(ranges) => {
                    let lookup = attributes().text(1, ANONYMOUS).number(2, REGISTER);
                    ("lookup", lookup.number(4, batch.set(&ranges)))
                }
            };
            list.nested(1, attributes().text(1, name).nested(2, data))
        });
        let rule = head.nested(4, steps);
        let Some(comment) = self.comment else { return rule };
        let length = u8::try_from(comment.len() + 1).expect("comments are short");
        rule.bytes(7, &[&[0, length], comment.as_bytes(), &[0]].concat())
    }

    fn address(self, which: Address) -> Rule {
        match which {
            Address::Source => self.payload(NETWORK_HEADER, 12, 4),
            Address::Destination => self.payload(NETWORK_HEADER, 16, 4),
            Address::Dialled => self.step("ct", register().number(2, 20).bytes(3, &[0])),
        }
    }

    fn connection_has(self, key: u32, bits: u32) -> Rule {
        self.step("ct", register().number(2, key)).mask(&bits.to_ne_bytes()).differs(&[0; 4])
    }

    fn meta(self, key: u32) -> Rule {
        self.step("meta", register().number(2, key))
    }

    fn payload(self, header: u32, offset: u32, length: u32) -> Rule {
        self.step("payload", register().number(2, header).number(3, offset).number(4, length))
    }

    fn mask<const N: usize>(self, bits: &[u8; N]) -> Rule {
        let length = u32::try_from(N).expect("a register is 16 bytes");
        let operands = register().number(2, REGISTER).number(3, length);
        self.step("bitwise", operands.nested(4, value(bits)).nested(5, value(&[0; N])))
    }

    fn equals(self, bytes: &[u8]) -> Rule {
        self.step("cmp", register().number(2, 0).nested(3, value(bytes)))
    }

    fn differs(self, bytes: &[u8]) -> Rule {
        self.step("cmp", register().number(2, 1).nested(3, value(bytes)))
    }

    fn verdict(self, verdict: Attributes) -> Rule {
        self.step("immediate", attributes().number(1, 0).nested(2, attributes().nested(2, verdict)))
    }

    fn step(mut self, name: &'static str, data: Attributes) -> Rule {
        self.steps.push(Step::Expression(name, data));
        self
    }
}

/// Most expressions name their register in attribute 1.
fn register() -> Attributes {
    attributes().number(1, REGISTER)
}

fn value(bytes: &[u8]) -> Attributes {
    attributes().bytes(1, bytes)
}
