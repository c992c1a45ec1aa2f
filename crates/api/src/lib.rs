//! The HTTP edge: E2B's routes, our own, and the proxy into guests, all on one port.
#![forbid(unsafe_code)]

mod auth;
mod e2b;
mod error;
mod extract;
mod own;
mod proxy;
mod router;
mod server;
mod tls;

use aenv_control::Control;
use aenv_types::server::ServerInfo;

pub use router::openapi;
pub use server::serve;
pub use tls::{Tls, TlsError};

#[derive(Debug)]
pub struct Api {
    pub control: Control,
    pub key: auth::Key,
    pub info: ServerInfo,
}

pub use auth::Key;

type Shared = axum::extract::State<std::sync::Arc<Api>>;
