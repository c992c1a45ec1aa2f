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
//! One that the node has paused unasked is *asleep*. To its owner it is running: it times out as
//! before, and any request wakes it. It keeps its task, for that deadline.

mod captures;
mod commands;
mod error;
mod live;
mod settings;
mod sleep;
mod starts;
mod task;

pub use self::captures::{Captured, Keep};
pub use self::error::CommandError;
pub use self::live::Live;
pub use self::starts::{Connected, NewSandbox, Origin, Resume};
pub(crate) use self::task::Tasks;
