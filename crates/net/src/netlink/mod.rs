//! Netlink's framing, and a blocking socket that speaks it.
//!
//! The published nftables encoders are GPL or bind a C library. With the framing written for
//! nftables, the few other requests cost less than a second, asynchronous netlink stack would.

pub mod conntrack;
pub mod route;
pub mod sockets;

use std::io;
use std::os::fd::OwnedFd;

use rustix::io::{Errno, retry_on_intr};
use rustix::net::{self, AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType};

pub const REPLACE: u16 = 0x100;
pub const EXCLUSIVE: u16 = 0x200;
pub const CREATE: u16 = 0x400;
pub const APPEND: u16 = 0x800;
pub const DUMP: u16 = 0x300;
const REQUEST: u16 = 1;
const MULTIPART: u16 = 2;
const ERROR: u16 = 2;
const DONE: u16 = 3;
const NESTED: u16 = 0x8000;
const HEADER: usize = 16;
/// The kernel sends at most 32 KiB of a dump at a time.
const DATAGRAM: usize = 32 << 10;

/// A list of attributes being written.
#[derive(Clone, Debug, Default)]
pub struct Attributes(Vec<u8>);

pub fn attributes() -> Attributes {
    Attributes::default()
}

impl Attributes {
    pub fn bytes(mut self, kind: u16, value: &[u8]) -> Self {
        let length = u16::try_from(4 + value.len()).expect("callers keep attributes under 64 KiB");
        self.0.extend(length.to_ne_bytes());
        self.0.extend(kind.to_ne_bytes());
        self.0.extend(value);
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }

    pub fn text(self, kind: u16, value: &str) -> Self {
        self.bytes(kind, &[value.as_bytes(), &[0]].concat())
    }

    /// A number in the machine's byte order, as routing wants it.
    pub fn native(self, kind: u16, value: u32) -> Self {
        self.bytes(kind, &value.to_ne_bytes())
    }

    /// A number in network byte order, as netfilter wants it.
    pub fn number(self, kind: u16, value: u32) -> Self {
        self.bytes(kind, &value.to_be_bytes())
    }

    pub fn nested(self, kind: u16, inner: Attributes) -> Self {
        self.bytes(kind | NESTED, &inner.0)
    }

    fn after(&self, header: &[u8]) -> Vec<u8> {
        [header, &self.0].concat()
    }
}

/// The value of the attribute that `path` leads to, through nested lists.
pub fn find<'a>(list: &'a [u8], path: &[u16]) -> Option<&'a [u8]> {
    let Some((&wanted, rest)) = path.split_first() else { return Some(list) };
    find(each(list).find(|(kind, _)| *kind == wanted)?.1, rest)
}

/// The kinds and values of a list's attributes.
pub fn each(mut list: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let length = usize::from(u16::from_ne_bytes(field(list, 0)?));
        let attribute = (u16::from_ne_bytes(field(list, 2)?) & 0x3fff, list.get(4..length)?);
        list = list.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some(attribute)
    })
}

pub fn find_array<const N: usize>(list: &[u8], path: &[u16]) -> Option<[u8; N]> {
    field(find(list, path)?, 0)
}

pub fn find_text(list: &[u8], path: &[u16]) -> Option<String> {
    let value = find(list, path)?;
    Some(String::from_utf8_lossy(value.strip_suffix(&[0]).unwrap_or(value)).into_owned())
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

#[derive(Clone, Debug)]
pub struct Message {
    kind: u16,
    flags: u16,
    pub body: Vec<u8>,
}

impl Message {
    pub fn new(kind: u16, flags: u16, header: &[u8], attributes: Attributes) -> Message {
        Message { kind, flags: flags | REQUEST, body: attributes.after(header) }
    }

    fn write(&self, out: &mut Vec<u8>) {
        let length = u32::try_from(HEADER + self.body.len()).expect("a message is under 4 GiB");
        out.extend(length.to_ne_bytes());
        out.extend(self.kind.to_ne_bytes());
        out.extend(self.flags.to_ne_bytes());
        out.extend([0; 8]);
        out.extend(&self.body);
    }

    /// The messages of a datagram. The last may be cut short, as an error echoes its request.
    fn split(mut datagram: &[u8]) -> impl Iterator<Item = Message> {
        std::iter::from_fn(move || {
            let length = u32::from_ne_bytes(field(datagram, 0)?) as usize;
            let message = Message {
                kind: u16::from_ne_bytes(field(datagram, 4)?),
                flags: u16::from_ne_bytes(field(datagram, 6)?),
                body: datagram.get(HEADER..length.min(datagram.len()))?.to_vec(),
            };
            datagram = datagram.get(length.next_multiple_of(4)..).unwrap_or_default();
            Some(message)
        })
    }

    fn failure(&self) -> Option<io::Error> {
        let code = i32::from_ne_bytes(field(&self.body, 0)?);
        (matches!(self.kind, ERROR | DONE) && code < 0).then(|| io::Error::from_raw_os_error(-code))
    }
}

/// A netlink socket, bound for life to the network namespace of the thread that opens it.
#[derive(Debug)]
pub struct Socket(OwnedFd);

impl Socket {
    pub fn route() -> io::Result<Socket> {
        Socket::open(None)
    }

    pub fn netfilter() -> io::Result<Socket> {
        Socket::open(Some(net::netlink::NETFILTER))
    }

    fn open(protocol: Option<Protocol>) -> io::Result<Socket> {
        let family = AddressFamily::NETLINK;
        Ok(Socket(net::socket_with(family, SocketType::RAW, SocketFlags::CLOEXEC, protocol)?))
    }

    /// Makes the changes, and returns the first that the kernel refuses.
    pub fn execute(&mut self, messages: &[Message]) -> io::Result<()> {
        self.send(messages)?;
        // The kernel does the work inside `send`, so every complaint is queued by now.
        let mut first = None;
        loop {
            match self.receive(RecvFlags::DONTWAIT) {
                Ok(replies) => first = first.or_else(|| replies.iter().find_map(Message::failure)),
                Err(Errno::AGAIN) => return first.map_or(Ok(()), Err),
                // More complaints than the queue holds; the earliest are still in it.
                Err(Errno::NOBUFS) => {}
                Err(error) => return Err(error.into()),
            }
        }
    }

    pub fn query(&mut self, message: Message) -> io::Result<Vec<Message>> {
        self.send(&[message])?;
        let mut answers = Vec::new();
        loop {
            for reply in self.receive(RecvFlags::empty())? {
                if matches!(reply.kind, ERROR | DONE) {
                    return reply.failure().map_or(Ok(answers), Err);
                }
                let last = reply.flags & MULTIPART == 0;
                answers.push(reply);
                if last {
                    return Ok(answers);
                }
            }
        }
    }

    fn send(&self, messages: &[Message]) -> io::Result<()> {
        let mut datagram = Vec::new();
        messages.iter().for_each(|message| message.write(&mut datagram));
        if datagram.len() > DATAGRAM {
            net::sockopt::set_socket_send_buffer_size_force(&self.0, datagram.len())?;
        }
        retry_on_intr(|| net::send(&self.0, &datagram, SendFlags::empty()))?;
        Ok(())
    }

    fn receive(&self, flags: RecvFlags) -> Result<Vec<Message>, Errno> {
        let mut datagram = vec![0; DATAGRAM];
        let (length, _) = retry_on_intr(|| net::recv(&self.0, &mut datagram[..], flags))?;
        Ok(Message::split(&datagram[..length]).collect())
    }
}

impl std::os::fd::AsRawFd for Socket {
    fn as_raw_fd(&self) -> std::os::fd::RawFd {
        self.0.as_raw_fd()
    }
}
