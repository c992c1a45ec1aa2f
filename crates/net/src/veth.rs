//! The veth pair that joins a sandbox's namespace to the host.

use std::io;
use std::net::Ipv4Addr;
use std::num::NonZeroU64;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::host::Host;
use crate::namespace::{self, Namespace};
use crate::netlink::route::{self, End};
use crate::netlink::{Message, Socket};
use crate::slot::{self, Slot};

/// The name of the end inside the namespace.
pub const UPLINK: &str = "uplink";

/// A veth pair. Dropping it removes the pair, which blocks for some tens of milliseconds.
#[derive(Debug)]
pub struct Veth {
    host: Arc<Host>,
    pub slot: Slot,
}

impl Veth {
    /// Joins `namespace` to the host. `inside` is a routing socket of `namespace`.
    pub fn new(host: &Arc<Host>, namespace: &Namespace, inside: &mut Socket) -> io::Result<Veth> {
        host.namespace.enter(|| {
            let mut outside = Socket::route()?;
            let veth = Veth::claim(host, namespace, &mut outside)?;
            let name = veth.slot.interface();
            let (near, far) = (veth.slot.host_address(), veth.slot.namespace_address());

            let index = inside.interface(UPLINK)?.index;
            inside.execute(&configure(index, far, near))?;
            inside.execute(&[route::add_default_route(index, near)])?;

            namespace::disable_ipv6(&name)?;
            namespace::set(&format!("ipv4/conf/{name}/forwarding"), "1")?;
            let index = outside.interface(&name)?.index;
            outside.execute(&configure(index, near, far))?;

            // The end raised first drops packets until the kernel has noticed its carrier.
            let deadline = Instant::now() + Duration::from_secs(5);
            while !inside.interface(UPLINK)?.working {
                if Instant::now() > deadline {
                    return Err(io::Error::other(format!("{name} got no carrier")));
                }
                std::thread::sleep(Duration::from_micros(100));
            }
            Ok(veth)
        })
    }

    /// Takes over the pair that an earlier server left in `slot`.
    pub fn adopt(host: &Arc<Host>, slot: Slot) -> io::Result<Veth> {
        let gone = || io::Error::other(format!("{} has gone", slot.interface()));
        host.take_leftover(slot).then(|| Veth { host: host.clone(), slot }).ok_or_else(gone)
    }

    /// Sets the operator's limit on what the sandbox exchanges with the outside, in each direction.
    pub fn limit(&self, namespace: &Namespace, rate: Option<NonZeroU64>) -> io::Result<()> {
        namespace.enter(|| limit_rate(UPLINK, rate))?;
        self.host.namespace.enter(|| limit_rate(&self.slot.interface(), rate))
    }

    fn claim(host: &Arc<Host>, namespace: &Namespace, outside: &mut Socket) -> io::Result<Veth> {
        for slot in (0..slot::COUNT).map(Slot).filter(|slot| host.reserve(*slot)) {
            let near = End { name: &slot.interface(), mac: slot::mac(slot.host_address()) };
            let far = End { name: UPLINK, mac: slot::mac(slot.namespace_address()) };
            let request = route::add_veth(near, host.group, far, namespace.as_fd());
            let Err(error) = outside.execute(&[request]) else {
                return Ok(Veth { host: host.clone(), slot });
            };
            host.release(slot);
            // Otherwise another server has the slot.
            if error.kind() != io::ErrorKind::AlreadyExists {
                return Err(error);
            }
        }
        Err(io::Error::other(format!("all {} links of this host are in use", slot::COUNT)))
    }
}

impl Drop for Veth {
    fn drop(&mut self) {
        if let Err(error) = self.host.remove_veth(self.slot) {
            tracing::warn!(%error, "cannot remove {}", self.slot.interface());
        }
        self.host.release(self.slot);
    }
}

fn configure(index: u32, own: Ipv4Addr, peer: Ipv4Addr) -> [Message; 3] {
    [
        route::add_address(index, own, 31),
        route::set_up(index, true),
        route::add_neighbour(index, peer, slot::mac(peer)),
    ]
}

/// Holds what leaves by `interface`, in this thread's namespace, to `rate` bytes a second.
fn limit_rate(interface: &str, rate: Option<NonZeroU64>) -> io::Result<()> {
    let mut routing = Socket::route()?;
    let index = routing.interface(interface)?.index;
    match rate {
        Some(rate) => routing.execute(&[route::set_token_bucket(index, rate.get())]),
        None => routing.execute(&[route::delete_queue(index)]).or_else(|error| {
            // Kernels differ in how they say that it has none.
            let had_none = matches!(error.raw_os_error(), Some(libc::ENOENT | libc::EINVAL));
            if had_none { Ok(()) } else { Err(error) }
        }),
    }
}
