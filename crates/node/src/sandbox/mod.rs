//! The task that owns a sandbox.
//!
//! ```text
//!             create               pause, timeout, shutdown
//!   starting ────────▶ running ─────────────────────────────▶ paused
//!      │               │  │ ▲ ◀─────────────────────────────    │
//!      │               │  └─┘       connect, traffic, restart   │
//!      │ failure       │  capture                               │ kill, retention
//!      ▼               ▼ kill, timeout, the guest's own end     ▼
//!      └───────────────┴─────────────── gone ───────────────────┘
//! ```
//!
//! Commands come from a queue and run to their end, so transitions cannot interleave and a caller
//! that goes away cancels nothing. A failed resume leaves the sandbox paused and a failed capture
//! leaves it running. A sandbox that is not running has a task only while commands wait for it.
//!
//! A sandbox that the node has paused unasked is *asleep*. To its owner it is running: it times out
//! as before, and any request wakes it. It keeps its task, for that deadline. A sandbox that has
//! asked to be restored after a fault passes through the same state, with its last capture.

mod captures;
mod checkpoints;
mod commands;
mod error;
mod faults;
mod lease;
mod live;
mod moves;
mod queue;
mod records;
mod recovery;
mod settings;
mod sleep;
mod starts;
mod task;
mod teams;

pub use self::captures::Captured;
pub use self::commands::Sandboxes;
pub use self::error::CommandError;
pub use self::live::{CommandLog, Live};
pub use self::moves::Patience;
pub use self::queue::Stopped;
pub(crate) use self::queue::Tasks;
pub use self::recovery::OpenError;
pub(crate) use self::recovery::Recovery;
pub use self::starts::{Connected, NewSandbox, Origin, Resume};
pub use self::task::Keep;
