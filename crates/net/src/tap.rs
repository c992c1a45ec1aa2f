//! The guest's tap: making it, and knowing when it carries packets.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use aenv_types::network::{
    GATEWAY_ADDRESS, GATEWAY_MAC, GUEST_ADDRESS, GUEST_MAC, PREFIX_LENGTH, TAP_NAME,
};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::watch;

use crate::netlink::{Socket, route};

/// Makes the tap in this thread's namespace, which must be that of `routing`.
pub fn create(routing: &mut Socket, owner: u32) -> io::Result<()> {
    // Raised only once it is closed: a tap that is up with no carrier has its next carrier treated
    // as urgent, where the kernel otherwise takes up to a second.
    create_persistent(owner)?;
    configure(routing)
}

pub fn configure(routing: &mut Socket) -> io::Result<()> {
    let index = routing.interface(TAP_NAME)?.index;
    routing.execute(&[
        route::set_mac(index, GATEWAY_MAC),
        route::add_address(index, GATEWAY_ADDRESS, PREFIX_LENGTH),
        route::set_up(index, true),
        route::add_neighbour(index, GUEST_ADDRESS, GUEST_MAC),
    ])
}

/// Some kernels let only a privileged user open a tap that has no owner.
pub fn create_persistent(owner: u32) -> io::Result<()> {
    let device = File::options().read(true).write(true).open("/dev/net/tun");
    let device = device.map_err(|e| io::Error::new(e.kind(), format!("/dev/net/tun: {e}")))?;
    // SAFETY: `ifreq` is plain data, for which zeros are valid.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (to, from) in request.ifr_name.iter_mut().zip(TAP_NAME.bytes()) {
        *to = libc::c_char::from_ne_bytes([from]);
    }
    let flags = libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR;
    request.ifr_ifru.ifru_flags = flags.try_into().expect("the flags fit 15 bits");
    // SAFETY: the descriptor is open, the first call takes an `ifreq` and the others a number.
    let failed = unsafe {
        libc::ioctl(device.as_raw_fd(), libc::TUNSETIFF, &raw mut request) < 0
            || libc::ioctl(device.as_raw_fd(), libc::TUNSETOWNER, libc::c_ulong::from(owner)) < 0
            || libc::ioctl(device.as_raw_fd(), libc::TUNSETPERSIST, 1 as libc::c_ulong) < 0
    };
    if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Opens the socket for [`follow`] in this thread's namespace, and says whether the tap works now.
pub fn changes() -> io::Result<(AsyncFd<Socket>, bool)> {
    let socket = Socket::interface_changes()?;
    let working = Socket::route()?.interface(TAP_NAME)?.working;
    // SAFETY: a `Socket` owns its descriptor, and never closes or replaces it while it lives.
    Ok((unsafe { AsyncFd::register(socket) }?, working))
}

/// Keeps `working` true while packets sent to the tap reach a VMM.
///
/// The kernel starts the tap's queue a moment after a VMM opens it, and drops what is sent before
/// that; a lost SYN costs a second. It announces the change only once the queue runs.
pub async fn follow(changes: AsyncFd<Socket>, working: watch::Sender<bool>) {
    loop {
        match changes.async_io(Interest::READABLE, Socket::changed_interfaces).await {
            Ok(interfaces) => {
                if let Some(tap) = interfaces.iter().rfind(|interface| interface.name == TAP_NAME) {
                    working.send_replace(tap.working);
                }
            }
            Err(error) => {
                tracing::warn!(%error, "lost track of a tap's carrier");
                working.send_replace(true);
                return;
            }
        }
    }
}
