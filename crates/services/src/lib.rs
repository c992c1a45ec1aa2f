//! What a running guest calls on its host: the resolver, the proxy, the relay to the mirrors, and
//! the server of its volumes.
//!
//! They run in a daemon of their own, so that a guest notices neither a crash nor an upgrade of the
//! server. The server tells it everything, and tells a new one again if it dies.
#![forbid(unsafe_code)]

mod client;
mod daemon;
mod link;
mod process;
mod protocol;

pub use client::Services;
pub use daemon::{DaemonError, run_daemon};
pub use link::ServedLink;
pub use process::{Launcher, ServicesError};
pub use protocol::{LinkId, Settings, VolumeAccess};
