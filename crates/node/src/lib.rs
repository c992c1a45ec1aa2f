//! One machine's sandboxes and builds.
//!
//! Everything that users do is a restore ([`guest`]) or a capture of one. A task for each sandbox
//! ([`sandbox`]) puts those in order and records them; [`template`] makes what they start from.
#![forbid(unsafe_code)]

mod capacity;
mod guest;
mod keeper;
mod keyed_lock;
mod node;
mod parts;
mod placeholders;
mod sandbox;
mod template;

pub use capacity::{Capacity, CapacityError};
pub use guest::{AgentError, CaptureError, End, RequestBody, RestoreError, Route, RouteError};
pub use keeper::Hold;
pub use node::{Node, OpenError};
pub use parts::Config;
pub use placeholders::{PlaceholderError, resolve_secrets};
pub use sandbox::{Captured, CommandError, Connected, Keep, Live, NewSandbox, Resume};
pub use template::{PrepareError, PullError};
