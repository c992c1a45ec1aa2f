//! The agent's protocol, against a server on loopback that runs real commands on this machine.
#![allow(clippy::unwrap_used, reason = "in a test a panic is the failure report")]

mod client;
mod commands;
mod files;
mod host;
mod output;
mod tree;
mod users;
mod watching;
