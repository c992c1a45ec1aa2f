//! One machine's running sandboxes: their tasks, their pools and their memory.
//!
//! Everything that users do is a restore of a [`Guest`] or a capture of one. A task for each
//! sandbox puts those in order and records them, and [`Sandboxes`] sends it commands.

#![forbid(unsafe_code)]

mod capacity;
mod fair_queue;
mod forwards;
mod guest;
mod host;
mod inspect;
mod memory;
mod metrics;
mod node;
mod placeholders;
mod pool;
mod sandbox;
mod variants;
mod watch;

pub use capacity::{Capacity, CapacityError};
pub use forwards::Scope;
pub use guest::{
    AgentError, CaptureError, End, Guest, RequestBody, RestoreError, Route, RouteError, Start,
};
pub use host::{Config, Host, Tuning};
pub use inspect::{Helper, InspectError, Inspector};
pub use node::Node;
pub use placeholders::{PlaceholderError, resolve_secrets, widest_egress};
pub use pool::PoolFiller;
pub use sandbox::{
    Captured, CommandError, CommandLog, Connected, Keep, Live, NewSandbox, OpenError, Origin,
    Patience, Resume, Sandboxes, Stopped,
};
pub use variants::{PrepareError, Variants};
