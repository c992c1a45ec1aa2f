//! What runs inside every sandbox: PID 1, and the agent that speaks E2B's envd protocol.
//!
//! Under emulation every instruction is translated anew after a restore, so the paths of
//! `/aenv/init` and of starting a command stay on one thread and make few system calls.

mod accounts;
mod additions;
pub mod agent;
pub mod boot;
mod build;
mod compare;
pub mod console;
mod context;
mod disks;
mod files;
mod gvisor;
mod links;
pub mod modprobe;
mod pollable;
mod process;
mod step;
pub mod sudo;
mod wire;

pub use step::StepError;
