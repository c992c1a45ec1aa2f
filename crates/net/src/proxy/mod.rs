//! The transparent proxy that applies domain and header rules.

pub const HTTP: u16 = 80;
pub const HTTPS: u16 = 443;
/// Where it listens, on the gateway's address.
pub const PORT: u16 = 3128;
