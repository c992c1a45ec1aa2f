//! Namespaces, taps and egress rules for sandboxes.
//!
//! ```text
//!            a sandbox's namespace                        the host
//! guest ─ tap0 ─┬─ its policy, NAT ─────┬─ uplink ─ aenvN ─ bans, NAT ─ internet
//!               ├─ proxy (80, 443) ─────┘
//!               ├─ relay ···································· package mirrors
//!               ├─ resolver (53) ···························· the host's resolvers
//!               └─ `Dialer::dial`, `Serving::listen`
//! ```

mod authority;
mod bans;
mod context;
mod dial;
mod dns;
mod firewall;
mod health;
mod host;
mod limits;
mod link;
mod mirrors;
mod namespace;
mod netlink;
mod network;
mod nft;
mod packet_socket;
mod policy;
mod proxy;
mod ranges;
mod relay;
mod services;
mod slot;
mod tap;
mod veth;

pub use authority::{Authority, AuthorityError, IssueError};
pub use bans::host_addresses;
pub use dial::Dialer;
pub use dns::Resolvers;
pub use link::{EgressError, Link, TakeError};
pub use mirrors::{InvalidMirror, Mirror, Mirrors};
pub use network::{Config, Network, StartError};
pub use packet_socket::replace_tap;
pub use policy::{InvalidEgress, check_egress};
pub use services::{ServiceConfig, ServiceError, Services, Serving};
pub use tap::create_persistent as create_tap;

/// Runs `work` to its end on a thread that may block, even if the caller stops waiting.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await.map_err(|error| error.try_into_panic()) {
        Ok(value) => value,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and is about to drop this task.
        Err(Err(_)) => std::future::pending().await,
    }
}
