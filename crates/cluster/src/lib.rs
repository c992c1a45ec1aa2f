//! What makes many nodes one server. PostgreSQL is the only coordinator.
//!
//! A node holds a [`Lease`]. A gateway follows the [`Fleet`], places new sandboxes on it, finds
//! the others through a [`Directory`], and settles what dead nodes leave.
#![forbid(unsafe_code)]

mod calls;
mod directory;
mod fleet;
mod identity;
mod lease;
mod placement;
mod remains;

pub use aenv_store::PeerError;
pub use calls::{Act, CALL_PATH, Call, Caller, Child};
pub use directory::{Directory, Place};
pub use fleet::{Fleet, Member};
pub use identity::{Identity, IdentityError, agreed_authority};
pub use lease::{Lease, LeaseError};
pub use placement::Demand;
pub use remains::Fate;
