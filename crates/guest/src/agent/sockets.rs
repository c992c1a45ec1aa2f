//! Ends the TCP connections whose other end did not come along with a restore.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::os::fd::OwnedFd;

use aenv_types::agent::PORT;
use aenv_types::network::GUEST_ADDRESS;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

const NLMSG_ERROR: u16 = 2;
const NLMSG_DONE: u16 = 3;
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const SOCK_DESTROY: u16 = 21;
const REQUEST: u16 = 0x1;
const DUMP: u16 = 0x300;
const HEADER: usize = 16;
const TCP: u8 = 6;
/// ESTABLISHED, SYN_SENT, SYN_RECV, FIN_WAIT1, FIN_WAIT2 and CLOSE_WAIT: a program may wait on these.
const STATES: u32 = 0b1_0011_1110;

/// The kernel's `inet_diag_sockid`: two ports, two addresses, an interface and a cookie.
type SocketId = [u8; 48];

pub fn destroy_outside_connections() -> io::Result<()> {
    let (kind, protocol) = (SocketType::DGRAM, Some(netlink::SOCK_DIAG));
    let diag = net::socket_with(AddressFamily::NETLINK, kind, SocketFlags::CLOEXEC, protocol)?;
    // A listener on `::` holds its IPv4 connections as IPv6 sockets.
    let mut doomed = Vec::new();
    for family in [AddressFamily::INET, AddressFamily::INET6] {
        let sockets = list(&diag, family)?.into_iter();
        doomed.extend(sockets.filter(|id| leads_outside(family, id)).map(|id| (family, id)));
    }
    // Only a socket that has closed meanwhile gets an answer, so none is read.
    doomed.iter().try_for_each(|(family, id)| send(&diag, SOCK_DESTROY, *family, id))
}

/// Sends an `inet_diag_req_v2`.
fn send(diag: &OwnedFd, kind: u16, family: AddressFamily, id: &SocketId) -> io::Result<()> {
    let flags = if kind == SOCK_DIAG_BY_FAMILY { REQUEST | DUMP } else { REQUEST };
    let message = [
        &72u32.to_ne_bytes()[..],
        &kind.to_ne_bytes(),
        &flags.to_ne_bytes(),
        &[0; 8],
        &[family.as_raw().to_le_bytes()[0], TCP, 0, 0],
        &STATES.to_ne_bytes(),
        id,
    ];
    net::send(diag, &message.concat(), SendFlags::empty())?;
    Ok(())
}

fn list(diag: &OwnedFd, family: AddressFamily) -> io::Result<Vec<SocketId>> {
    send(diag, SOCK_DIAG_BY_FAMILY, family, &[0; 48])?;
    let (mut sockets, mut buffer) = (Vec::new(), [0; 8192]);
    loop {
        let (size, _) = net::recv(diag, &mut buffer[..], RecvFlags::empty())?;
        let mut rest = &buffer[..size];
        while let Some(&[a, b, c, d, e, f]) = rest.first_chunk() {
            let payload = rest.get(HEADER..).unwrap_or_default();
            if let NLMSG_DONE | NLMSG_ERROR = u16::from_ne_bytes([e, f]) {
                return match payload.first_chunk().map_or(0, |code| i32::from_ne_bytes(*code)) {
                    0.. => Ok(sockets),
                    code => Err(io::Error::from_raw_os_error(-code)),
                };
            }
            sockets.extend(payload.get(4..).and_then(<[u8]>::first_chunk::<48>));
            let length = (u32::from_ne_bytes([a, b, c, d]) as usize).max(HEADER);
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        }
    }
}

fn leads_outside(family: AddressFamily, id: &SocketId) -> bool {
    let address = |at: usize| match family {
        AddressFamily::INET => Some(Ipv4Addr::new(id[at], id[at + 1], id[at + 2], id[at + 3])),
        _ => Ipv6Addr::from(std::array::from_fn::<u8, 16, _>(|i| id[at + i])).to_ipv4_mapped(),
    };
    let is_the_agents = u16::from_be_bytes([id[0], id[1]]) == PORT;
    let (Some(local), Some(peer)) = (address(4), address(20)) else { return false };
    !is_the_agents && local == GUEST_ADDRESS && peer != GUEST_ADDRESS && routed_outside(peer)
}

/// Spares a container on a bridge inside the guest. Connecting a UDP socket sends nothing.
fn routed_outside(peer: Ipv4Addr) -> bool {
    let source = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))
        .and_then(|probe| probe.connect((peer, 1)).and_then(|()| probe.local_addr()));
    source.map_or(true, |source| source.ip() == IpAddr::V4(GUEST_ADDRESS))
}
