//! Interfaces, addresses, neighbours and routes. Numbers are those of `linux/rtnetlink.h`.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::io::Errno;
use rustix::net::RecvFlags;
use rustix::net::netlink::SocketAddrNetlink;

use super::{
    CREATE, DUMP, EXCLUSIVE, Message, REPLACE, Socket, attributes, field, find_array, find_text,
};

const NEW_LINK: u16 = 16;
const DELETE_LINK: u16 = 17;
const GET_LINK: u16 = 18;
const NEW_ADDRESS: u16 = 20;
const GET_ADDRESS: u16 = 22;
const NEW_ROUTE: u16 = 24;
const NEW_NEIGHBOUR: u16 = 28;
const NEW_QUEUE: u16 = 36;
const DELETE_QUEUE: u16 = 37;
const ROOT_QUEUE: u32 = u32::MAX;

const LINK_MAC: u16 = 1;
const LINK_NAME: u16 = 3;
const LINK_STATE: u16 = 16;
const LINK_INFO: u16 = 18;
const LINK_GROUP: u16 = 27;
const LINK_NAMESPACE: u16 = 28;
const LINK_SEND_QUEUES: u16 = 31;
const LINK_RECEIVE_QUEUES: u16 = 32;
const LINK_HEADER: usize = 16;
const STATE_UP: u8 = 6;
const IPV4: u8 = 2;

#[derive(Debug)]
pub struct Interface {
    pub index: u32,
    pub name: String,
    pub group: u32,
    /// It has a carrier, and the kernel has started its queue.
    pub working: bool,
}

impl Interface {
    fn parse(message: &Message) -> Option<Interface> {
        let list = message.body.get(LINK_HEADER..)?;
        Some(Interface {
            index: u32::from_ne_bytes(field(&message.body, 4)?),
            name: find_text(list, &[LINK_NAME])?,
            group: find_array(list, &[LINK_GROUP]).map_or(0, u32::from_ne_bytes),
            working: message.kind == NEW_LINK && find_array(list, &[LINK_STATE])? == [STATE_UP],
        })
    }
}

impl Socket {
    pub fn interface(&mut self, name: &str) -> io::Result<Interface> {
        let request = attributes().text(LINK_NAME, name);
        let replies = self.query(Message::new(GET_LINK, 0, &[0; LINK_HEADER], request))?;
        replies.iter().find_map(Interface::parse).ok_or_else(|| Errno::NODEV.into())
    }

    pub fn interfaces(&mut self) -> io::Result<Vec<Interface>> {
        let replies = self.query(Message::new(GET_LINK, DUMP, &[0; LINK_HEADER], attributes()))?;
        Ok(replies.iter().filter_map(Interface::parse).collect())
    }

    pub fn addresses(&mut self) -> io::Result<Vec<Ipv4Addr>> {
        const HEADER: [u8; 8] = [IPV4, 0, 0, 0, 0, 0, 0, 0];
        let replies = self.query(Message::new(GET_ADDRESS, DUMP, &HEADER, attributes()))?;
        let own = |reply: &Message| find_array::<4>(reply.body.get(HEADER.len()..)?, &[2]);
        Ok(replies.iter().filter_map(own).map(Ipv4Addr::from).collect())
    }

    /// A socket that hears of each change to an interface.
    pub fn interface_changes() -> io::Result<Socket> {
        let socket = Socket::route()?;
        rustix::net::bind(&socket.0, &SocketAddrNetlink::new(0, 1))?;
        Ok(socket)
    }

    /// Reads the changes that an `interface_changes` socket has heard of, without blocking.
    pub fn changed_interfaces(&self) -> io::Result<Vec<Interface>> {
        Ok(self.receive(RecvFlags::DONTWAIT)?.iter().filter_map(Interface::parse).collect())
    }
}

/// One end of a veth pair.
#[derive(Debug)]
pub struct End<'a> {
    pub name: &'a str,
    pub mac: [u8; 6],
}

pub fn add_veth(near: End, group: u32, far: End, namespace: BorrowedFd) -> Message {
    let describe = |end: End| {
        attributes()
            .text(LINK_NAME, end.name)
            .bytes(LINK_MAC, &end.mac)
            .native(LINK_SEND_QUEUES, 1)
            .native(LINK_RECEIVE_QUEUES, 1)
    };
    let peer = describe(far).native(LINK_NAMESPACE, namespace.as_raw_fd().cast_unsigned());
    let data = attributes().bytes(1, &peer.after(&[0; LINK_HEADER]));
    let info = attributes().text(1, "veth").nested(2, data);
    let link = describe(near).native(LINK_GROUP, group).nested(LINK_INFO, info);
    Message::new(NEW_LINK, CREATE | EXCLUSIVE, &[0; LINK_HEADER], link)
}

pub fn delete(index: u32) -> Message {
    Message::new(DELETE_LINK, 0, &words([0, index, 0, 0]), attributes())
}

pub fn set_mac(index: u32, mac: [u8; 6]) -> Message {
    Message::new(NEW_LINK, 0, &words([0, index, 0, 0]), attributes().bytes(LINK_MAC, &mac))
}

pub fn set_up(index: u32, up: bool) -> Message {
    Message::new(NEW_LINK, 0, &words([0, index, u32::from(up), 1]), attributes())
}

pub fn add_address(index: u32, address: Ipv4Addr, prefix_length: u8) -> Message {
    let header = [[IPV4, prefix_length, 0, 0], index.to_ne_bytes()].concat();
    let list = attributes().bytes(1, &address.octets()).bytes(2, &address.octets());
    Message::new(NEW_ADDRESS, CREATE | EXCLUSIVE, &header, list)
}

/// A permanent entry: it needs no ARP, and does not count against the kernel's cap on neighbours.
pub fn add_neighbour(index: u32, address: Ipv4Addr, mac: [u8; 6]) -> Message {
    let [a, b] = libc::NUD_PERMANENT.to_ne_bytes();
    let header = [[IPV4, 0, 0, 0], index.to_ne_bytes(), [a, b, 0, 0]].concat();
    let list = attributes().bytes(1, &address.octets()).bytes(2, &mac);
    Message::new(NEW_NEIGHBOUR, CREATE, &header, list)
}

pub fn add_default_route(index: u32, gateway: Ipv4Addr) -> Message {
    let kind = [libc::RT_TABLE_MAIN, libc::RTPROT_STATIC, 0, libc::RTN_UNICAST];
    let header = [[IPV4, 0, 0, 0], kind, [0; 4]].concat();
    let list =
        attributes().bytes(libc::RTA_GATEWAY, &gateway.octets()).native(libc::RTA_OIF, index);
    Message::new(NEW_ROUTE, CREATE | EXCLUSIVE, &header, list)
}

/// Limits the rate, with a queue of a tenth of a second. Numbers are those of `linux/pkt_sched.h`.
pub fn set_token_bucket(index: u32, bytes_per_second: u64) -> Message {
    let narrow = |bytes: u64| u32::try_from(bytes).unwrap_or(u32::MAX);
    // A veth passes on packets of up to 64 KiB.
    let burst = narrow(bytes_per_second / 100).max(128 << 10);
    let queue = narrow(bytes_per_second / 10).saturating_add(burst);
    let ethernet = u32::from_ne_bytes([0, 1, 0, 0]);
    let rate = words([ethernet, 0, narrow(bytes_per_second), 0, 0, 0, queue, 0, 0]);
    let options =
        attributes().bytes(1, &rate).bytes(4, &bytes_per_second.to_ne_bytes()).native(6, burst);
    let list = attributes().text(1, "tbf").nested(2, options);
    Message::new(NEW_QUEUE, CREATE | REPLACE, &words([0, index, 0, ROOT_QUEUE, 0]), list)
}

pub fn delete_queue(index: u32) -> Message {
    Message::new(DELETE_QUEUE, 0, &words([0, index, 0, ROOT_QUEUE, 0]), attributes())
}

fn words<const N: usize>(words: [u32; N]) -> Vec<u8> {
    words.map(u32::to_ne_bytes).concat()
}
