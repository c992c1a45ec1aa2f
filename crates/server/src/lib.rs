//! The commands that work on this machine itself: the server's options, and how its parts are built,
//! started and stopped.

pub mod access;
pub mod bundle;
pub mod catalog;
pub mod claim;
pub mod cluster;
mod confinement;
pub mod daemon;
pub mod doctor;
mod edge;
mod engine;
pub mod export;
mod flags;
pub mod log;
mod mirrors;
mod registries;
pub mod runtime;
pub mod serve;
pub mod services;
pub mod setup;
mod sharing;
pub mod signals;
mod storage;
mod supervisor;

pub use aenv_image::{WRITE_CHANGES, write_changes};

/// The guest's PID 1 and agent.
const AGENT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/aenv-guest"));
