//! The operator's limit on what a sandbox exchanges with the outside, in each direction.

use std::io;
use std::num::NonZeroU64;

use crate::netlink::{Socket, route};

/// Holds what leaves by `interface`, in this thread's namespace, to `rate` bytes a second.
pub fn set(interface: &str, rate: Option<NonZeroU64>) -> io::Result<()> {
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
