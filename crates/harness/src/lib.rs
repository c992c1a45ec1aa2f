//! Real servers and sandboxes for tests.
//!
//! ```no_run
//! use aenv_harness::{Server, Shell};
//! # async fn test() {
//! let server = Server::start().await;
//! let sandbox = server.sandbox().await;
//! assert_eq!(sandbox.sh("echo hello").await, "hello");
//! # }
//! ```
//!
//! Each test has a server of its own, in a network namespace with no route out. The namespace
//! belongs to the test's thread, so tests use `#[tokio::test]` with its single thread.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `AENV_TEST_CACHE` | where kernels, images and prepared data directories are kept |
//! | `AENV_RUNTIME` | the runtime of the servers, but in tests that need another |
//! | `AENV_TEST_BINARY` | the `aenv` to test, if not the one beside the test |
#![allow(clippy::unwrap_used, reason = "a failure here is a failure of the test")]

pub mod cluster;
pub mod image;
mod internet;
mod lab;
mod lossy;
mod namespace;
mod postgres;
mod program;
pub mod registry;
mod runtime;
mod seed;
mod server;
mod shell;
pub mod storage;
mod swap;
mod wait;

pub use image::{Image, Layer};
pub use internet::Internet;
pub use lab::Lab;
pub use lossy::{Loss, LossyProxy};
pub use namespace::isolate;
pub use postgres::Postgres;
pub use program::{Background, output_of};
pub use registry::Registry;
pub use runtime::{BOOT, CRASH, needs_gvisor, needs_vm, on_gvisor};
pub use seed::{Seed, binary, copy_kernel_to};
pub use server::{Server, kill, runs};
pub use shell::Shell;
pub use storage::cache;
pub use swap::Swap;
pub use wait::eventually;
