//! The SQL record of sandboxes, templates and snapshots. With the store, it is the only truth.
#![forbid(unsafe_code)]

mod admission;
mod agreements;
mod audit;
pub mod builds;
mod checkpoints;
mod database;
mod disturbances;
mod ends;
mod events;
mod expiries;
mod histories;
mod holds;
mod last_states;
mod merges;
mod metadata;
mod needs;
mod nodes;
mod page;
mod quotas;
mod replies;
mod restores;
mod results;
mod roster;
mod runs;
mod sandboxes;
mod secrets;
mod snapshots;
mod stored;
pub mod templates;
#[cfg(test)]
mod tests;
mod trees;
mod turns;
mod uploads;
mod volumes;
mod whereabouts;

pub use admission::Admission;
pub use aenv_types::storage::Level;
pub use audit::AuditFilter;
pub use checkpoints::CheckpointFilter;
pub use database::{Catalog, CatalogError, DatabaseUrl, OpenError};
pub use ends::EndFilter;
pub use events::Due;
pub use holds::{Garbage, Holder};
pub use merges::Tier;
pub use nodes::{Enrolment, Renewal};
pub use page::{Cursor, Order, Page, PageRequest};
pub use quotas::OverQuota;
pub use roster::{Roster, TeamRecord};
pub use runs::RunLease;
pub use sandboxes::{Remains, SandboxFilter};
pub use secrets::Secret;
pub use snapshots::Snapshot;
pub use templates::{Build, BuildFilter, NewBuild, Owner, Published, TemplateKind};
pub use volumes::{Volume, VolumeRemoval};
