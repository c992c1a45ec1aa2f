//! Each test builds a host, an internet and guests out of namespaces of its own.
#![allow(clippy::unwrap_used, reason = "a failure in the test bed should fail the test")]

mod addresses;
mod authority;
mod dns;
mod domains;
mod guest;
mod headers;
mod host;
mod internet;
mod links;
mod world;
