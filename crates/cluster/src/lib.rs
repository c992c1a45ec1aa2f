//! What makes many nodes one server. PostgreSQL is the only coordinator.
//!
//! A node holds a [`Lease`]. A gateway follows the [`Fleet`], places new sandboxes on it, finds
//! the others through a [`Directory`], and settles what dead nodes leave.
#![forbid(unsafe_code)]

mod directory;
mod failover;
mod fleet;
mod identity;
mod lease;
mod locks;
mod placement;

pub use aenv_store::PeerError;
pub use directory::{Directory, Location};
pub use failover::Fate;
pub use fleet::{Fleet, Member};
pub use identity::{Identity, IdentityError, agreed_authority};
pub use lease::{Lease, LeaseError};
pub use locks::{KeyedLock, Locks, WorkLock};
pub use placement::Demand;
