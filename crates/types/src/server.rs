//! aenv's own routes, beside E2B's and [`crate::pull`].

use serde::{Deserialize, Serialize};

use crate::Platform;

/// GET; answers a [`ServerInfo`].
pub const SERVER_PATH: &str = "/aenv/v1/server";

/// GET with `Upgrade: tcp`; answers 101 and then carries a connection to the guest's port.
pub fn port_path(sandbox: &str, port: u16) -> String {
    format!("/aenv/v1/sandboxes/{sandbox}/ports/{port}")
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ServerInfo {
    pub version: String,
    pub platform: Platform,
    /// A sandbox's ports are at `{port}-{id}.{domain}`. It may end in a port of its own.
    pub domain: String,
    /// Whether it serves HTTPS under that domain.
    pub tls: bool,
}
