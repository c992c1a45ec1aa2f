//! A set in which rules note where packets were going, each place once.

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::Duration;

use super::{Batch, IPV4, NEW_SET, SUBSYSTEM};
use crate::netlink::{CREATE, DUMP, Message, Socket, attributes, each, find, find_array};

pub(super) const NAME: &str = "notes";
/// The set's id, which no other set of a batch has.
pub(super) const ID: u32 = u32::MAX;
const GET_ELEMENTS: u16 = SUBSYSTEM | 13;
/// The kernel keeps no time of an element but how long it has left.
const LIFE_MS: u64 = 365 * 24 * 3600 * 1000;
/// The default would wake a worker each second for every sandbox.
const COLLECT_EVERY_MS: u32 = 24 * 3600 * 1000;

#[derive(Debug)]
pub struct Note {
    pub to: SocketAddrV4,
    pub protocol: u8,
    pub age: Duration,
}

impl Batch {
    /// Adds the set that [`Rule::note`](super::Rule::note) writes in. A full set takes no more.
    pub fn notes(&mut self, size: u32) {
        const TIMEOUT_DYNAMIC: u32 = 0x30;
        const ADDRESS_PROTOCOL_PORT: u32 = 7 << 12 | 12 << 6 | 13;
        let set = self.in_table().text(2, NAME).number(3, TIMEOUT_DYNAMIC).number(10, ID);
        let set = set.number(4, ADDRESS_PROTOCOL_PORT).number(5, 12);
        let set = set.nested(9, attributes().number(1, size));
        let set = set.bytes(11, &LIFE_MS.to_be_bytes()).number(12, COLLECT_EVERY_MS);
        self.push(NEW_SET, CREATE, set);
    }
}

impl Socket {
    pub fn notes(&mut self, table: &str) -> io::Result<Vec<Note>> {
        let request = attributes().text(1, table).text(2, NAME);
        let replies = self.query(Message::new(GET_ELEMENTS, DUMP, &[IPV4, 0, 0, 0], request))?;
        let note = |element: &[u8]| {
            let [a, b, c, d, protocol, _, _, _, high, low] = find_array(element, &[1, 1])?;
            let left = u64::from_be_bytes(find_array(element, &[5])?);
            Some(Note {
                to: SocketAddrV4::new(Ipv4Addr::new(a, b, c, d), u16::from_be_bytes([high, low])),
                protocol,
                age: Duration::from_millis(LIFE_MS.saturating_sub(left)),
            })
        };
        let lists = replies.iter().filter_map(|reply| find(reply.body.get(4..)?, &[3]));
        Ok(lists.flat_map(each).filter_map(|(_, element)| note(element)).collect())
    }
}
