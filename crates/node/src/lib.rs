//! One machine's sandboxes and builds.
//!
//! Everything that users do is a restore ([`guest`]) or a capture of one. A task for each sandbox
//! ([`sandbox`]) puts those in order and records them; [`template`] makes what they start from.
#![forbid(unsafe_code)]

pub mod build;
mod capacity;
mod copies;
mod expiry;
mod guest;
mod inspect;
mod keyed_lock;
mod line;

mod memory;
mod metrics;
mod node;
mod parts;
mod placeholders;
mod pool;
mod sandbox;
pub mod storage;
mod teams;
pub mod template;
mod variants;
mod watch;
mod webhooks;

pub use capacity::{Capacity, CapacityError};
pub use copies::CopyError;
pub use guest::{AgentError, CaptureError, End, RequestBody, RestoreError, Route, RouteError};
pub use inspect::InspectError;
pub use keyed_lock::KeyedLock;
pub use node::{Node, OpenError, Stopped};
pub use parts::{Config, Tuning};
pub use placeholders::{PlaceholderError, resolve_secrets};
pub use sandbox::{
    Captured, CommandError, Connected, Keep, Live, NewSandbox, Origin, Patience, Resume, Witness,
};
pub use storage::Hold;
pub use variants::PrepareError;
