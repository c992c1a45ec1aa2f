//! The guest's two interfaces. Four ioctls need less code than netlink would.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use aenv_types::network::{GATEWAY_ADDRESS, GATEWAY_MAC, GUEST_ADDRESS, PREFIX_LENGTH};
use libc::{c_char, c_short, sockaddr};
use rustix::net::{AddressFamily, SocketType, socket};

use crate::step::{Step, StepError};

const UPLINK: &str = "eth0";

pub fn bring_up() -> Result<(), StepError> {
    let control =
        Control(socket(AddressFamily::INET, SocketType::DGRAM, None).step("open a socket")?);
    control.set_up("lo").step("bring up lo")?;
    // Nothing routes IPv6, and its autoconfiguration would keep waking an idle guest.
    if Path::new("/proc/sys/net/ipv6/conf").join(UPLINK).exists() {
        super::sysctl(&format!("net/ipv6/conf/{UPLINK}/disable_ipv6"), "1")?;
    }
    let netmask = Ipv4Addr::from_bits(u32::MAX << (32 - PREFIX_LENGTH));
    control.set_address(libc::SIOCSIFADDR, GUEST_ADDRESS).step("give eth0 its address")?;
    control.set_address(libc::SIOCSIFNETMASK, netmask).step("give eth0 its netmask")?;
    control.set_up(UPLINK).step("bring up eth0")?;
    control.add_default_route().step("add the default route")?;
    // Without it the first reply after a restore could wait for ARP.
    control.pin_gateway().step("add the gateway as a neighbour")
}

struct Control(OwnedFd);

impl Control {
    fn set_up(&self, interface: &str) -> io::Result<()> {
        let flags = c_short::try_from(libc::IFF_UP | libc::IFF_MULTICAST).unwrap_or_default();
        let mut request = interface_request(interface);
        request.ifr_ifru.ifru_flags = flags;
        // SAFETY: this request takes an `ifreq`.
        unsafe { self.ioctl(libc::SIOCSIFFLAGS, &request) }
    }

    fn set_address(&self, which: libc::Ioctl, address: Ipv4Addr) -> io::Result<()> {
        let mut request = interface_request(UPLINK);
        request.ifr_ifru.ifru_addr = inet(address);
        // SAFETY: both requests that `bring_up` passes take an `ifreq`.
        unsafe { self.ioctl(which, &request) }
    }

    fn add_default_route(&self) -> io::Result<()> {
        // SAFETY: it holds only integers and a pointer that may be null.
        let mut route: libc::rtentry = unsafe { std::mem::zeroed() };
        route.rt_dst = inet(Ipv4Addr::UNSPECIFIED);
        route.rt_genmask = inet(Ipv4Addr::UNSPECIFIED);
        route.rt_gateway = inet(GATEWAY_ADDRESS);
        route.rt_flags = libc::RTF_UP | libc::RTF_GATEWAY;
        // SAFETY: this request takes an `rtentry`.
        unsafe { self.ioctl(libc::SIOCADDRT, &route) }
    }

    fn pin_gateway(&self) -> io::Result<()> {
        let entry = libc::arpreq {
            arp_pa: inet(GATEWAY_ADDRESS),
            arp_ha: sockaddr { sa_family: libc::ARPHRD_ETHER, sa_data: padded(&GATEWAY_MAC) },
            arp_flags: libc::ATF_PERM | libc::ATF_COM,
            arp_netmask: inet(Ipv4Addr::UNSPECIFIED),
            arp_dev: padded(UPLINK.as_bytes()),
        };
        // SAFETY: this request takes an `arpreq`.
        unsafe { self.ioctl(libc::SIOCSARP, &entry) }
    }

    /// # Safety
    /// `request` must take a `T`, and only read it.
    unsafe fn ioctl<T>(&self, request: libc::Ioctl, argument: &T) -> io::Result<()> {
        // SAFETY: the caller's promise.
        match unsafe { libc::ioctl(self.0.as_raw_fd(), request, std::ptr::from_ref(argument)) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

fn interface_request(name: &str) -> libc::ifreq {
    // SAFETY: it holds only integers and a pointer that may be null.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name = padded(name.as_bytes());
    request
}

/// A `sockaddr_in` with port 0.
fn inet(address: Ipv4Addr) -> sockaddr {
    let [a, b, c, d] = address.octets();
    sockaddr { sa_family: AddressFamily::INET.as_raw(), sa_data: padded(&[0, 0, a, b, c, d]) }
}

fn padded<const N: usize>(bytes: &[u8]) -> [c_char; N] {
    std::array::from_fn(|i| c_char::from_ne_bytes([bytes.get(i).copied().unwrap_or(0)]))
}
