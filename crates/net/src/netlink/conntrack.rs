//! The connections that netfilter tracks. Numbers are those of `nfnetlink_conntrack.h`.

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};

use super::{DUMP, Message, NESTED, Socket, attributes, find, find_array};

const GET: u16 = 0x101;
const DELETE: u16 = 0x102;
const HEADER: [u8; 4] = [2, 0, 0, 0];
const ORIGINAL: u16 = 1;
const REPLY: u16 = 2;
const FILTER: u16 = 25;
const ADDRESSES: u16 = 1;
const PROTOCOL: u16 = 2;
const SOURCE: u16 = 1;
const DESTINATION: u16 = 2;

#[derive(Debug)]
pub struct Flow {
    pub tcp: bool,
    /// The ports are 0 in a protocol that has none.
    pub source: SocketAddrV4,
    pub destination: SocketAddrV4,
    /// Who really answers, which differs from `destination` when the flow is redirected.
    pub responder: Ipv4Addr,
    tuple: Vec<u8>,
}

impl Flow {
    fn parse(message: &Message) -> Option<Flow> {
        let list = message.body.get(HEADER.len()..)?;
        let tuple = find(list, &[ORIGINAL])?;
        let end = |side: u16| {
            let port = find_array(tuple, &[PROTOCOL, side + 1]).map_or(0, u16::from_be_bytes);
            Some(SocketAddrV4::new(find_array::<4>(tuple, &[ADDRESSES, side])?.into(), port))
        };
        Some(Flow {
            tcp: find_array(tuple, &[PROTOCOL, 1])? == [6],
            source: end(SOURCE)?,
            destination: end(DESTINATION)?,
            responder: find_array::<4>(list, &[REPLY, ADDRESSES, SOURCE])?.into(),
            tuple: tuple.to_vec(),
        })
    }
}

impl Socket {
    pub fn flows_from(&mut self, source: Ipv4Addr) -> io::Result<Vec<Flow>> {
        let addresses = attributes().bytes(SOURCE, &source.octets());
        let request = attributes()
            .nested(ORIGINAL, attributes().nested(ADDRESSES, addresses))
            .nested(FILTER, attributes().native(1, 1).native(2, 0));
        let replies = self.query(Message::new(GET, DUMP, &HEADER, request))?;
        // An old kernel ignores the filter.
        Ok(replies.iter().filter_map(Flow::parse).filter(|f| *f.source.ip() == source).collect())
    }

    pub fn forget(&mut self, flow: &Flow) -> io::Result<()> {
        let request = attributes().bytes(ORIGINAL | NESTED, &flow.tuple);
        match self.execute(&[Message::new(DELETE, 0, &HEADER, request)]) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            result => result,
        }
    }
}
