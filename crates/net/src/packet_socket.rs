//! The guest's end of a link for gVisor, whose own filter forbids it to read from a tap.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use aenv_types::network::{GATEWAY_MAC, TAP_NAME};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with, sockopt};

use crate::namespace::{self, Namespace};
use crate::netlink::Socket;
use crate::netlink::route::{self, End};
use crate::tap;

const FAR_NAME: &str = "guest";
/// It is not the guest's, so that the host's kernel drops its own copy of each packet at once.
const FAR_MAC: [u8; 6] = [0x02, 0xae, 0, 0, 0, 1];
const BUFFER_BYTES: usize = 4 << 20;

/// Replaces the tap of this thread's namespace with a veth of the same name, and returns a packet
/// socket on its far end. That end is alone in a namespace, so the socket can reach nothing else.
pub fn replace_tap() -> io::Result<OwnedFd> {
    let (mut routing, far) = (Socket::route()?, Namespace::create()?);
    let near_end = End { name: TAP_NAME, mac: GATEWAY_MAC };
    let far_end = End { name: FAR_NAME, mac: FAR_MAC };
    // The namespace in which a server tries a runtime is empty.
    let tap = routing.interface(TAP_NAME).map(|tap| route::delete(tap.index));
    let veth = route::add_veth(near_end, 0, far_end, far.as_fd());
    routing.execute(&Vec::from_iter(tap.into_iter().chain([veth])))?;
    tap::configure(&mut routing)?;
    far.enter(|| {
        let mut routing = Socket::route()?;
        let index = routing.interface(FAR_NAME)?.index;
        namespace::disable_ipv6(FAR_NAME)?;
        routing.execute(&[route::set_up(index, true)])?;
        open(index)
    })
}

fn open(interface: u32) -> io::Result<OwnedFd> {
    let socket = socket_with(AddressFamily::PACKET, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    sockopt::set_socket_recv_buffer_size_force(&socket, BUFFER_BYTES)?;
    // SAFETY: it is plain data, for which zeros are valid.
    let mut address: libc::sockaddr_ll = unsafe { std::mem::zeroed() };
    address.sll_family = AddressFamily::PACKET.as_raw();
    address.sll_protocol = u16::try_from(libc::ETH_P_ALL).map_err(io::Error::other)?.to_be();
    address.sll_ifindex = interface.cast_signed();
    let length = size_of_val(&address).try_into().map_err(io::Error::other)?;
    // SAFETY: the descriptor is open, and the address has that length.
    match unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), length) } {
        0 => Ok(socket),
        _ => Err(io::Error::last_os_error()),
    }
}
