//! Opening the namespace's tap for a VMM, which may make no socket and open no file for writing.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use aenv_types::network::TAP_NAME;

/// Opens the tap of this thread's network namespace.
pub(crate) fn open() -> io::Result<OwnedFd> {
    let device = File::options().read(true).write(true).open("/dev/net/tun")?;
    // SAFETY: `ifreq` is plain data, for which zeros are valid.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    let name = TAP_NAME.bytes().map(u8::cast_signed);
    request.ifr_name.iter_mut().zip(name).for_each(|(to, from)| *to = from);
    let flags = libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR;
    request.ifr_ifru.ifru_flags = flags.try_into().map_err(io::Error::other)?;
    // SAFETY: the descriptor is open, and the call takes an `ifreq`.
    match unsafe { libc::ioctl(device.as_raw_fd(), libc::TUNSETIFF, &raw mut request) } {
        0 => Ok(device.into()),
        _ => Err(io::Error::last_os_error()),
    }
}
