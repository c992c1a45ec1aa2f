//! The HTTP edge: E2B's routes, our own, and the proxy into guests, all on one port.
#![forbid(unsafe_code)]

#[macro_use]
mod route;

mod auth;
mod dashboard;
mod e2b;
mod error;
mod extract;
mod gateway;
mod guard;
mod limits;
mod member;
mod once;
mod own;
mod proxy;
mod raw_targets;
mod request_log;
mod router;
mod server;
mod signed_uploads;
mod site;
mod state;
mod tls;
mod unread;

pub use gateway::{Gateway, serve_gateway};
pub use limits::Limits;
pub use member::{serve_members, serve_node, serve_probes};
pub use router::openapi;
pub use site::serve;
pub use state::Api;
pub use tls::{Tls, TlsError};
