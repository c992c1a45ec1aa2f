//! An HTTP client for an aenv server: its control plane, and the agents of its sandboxes.
#![forbid(unsafe_code)]

mod access;
pub mod build;
mod checkpoints;
mod client;
mod error;
mod files;
mod fleet;
mod forward;
mod history;
mod lists;
mod node;
mod process;
mod pull;
mod reply;
mod runs;
mod sandbox;
pub mod storage;

pub use access::AuditFilter;
pub use aenv_types::connect::End;
pub use client::Client;
pub use error::{Error, Refusal};
pub use files::{Download, Entry, Files, Kind, Unpacking};
pub use forward::Calls;
pub use lists::{EndFilter, SandboxFilter};
pub use process::{Command, Event, Output, Process, ProcessHandle, Signal, Size};
pub use reqwest::{Method, StatusCode, Upgraded};
pub use sandbox::Sandbox;

type Result<T> = std::result::Result<T, Error>;
