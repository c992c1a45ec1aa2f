//! The SQL record of everything that users have: sandboxes, templates, snapshots, teams and more.
//!
//! With the store, it is the only state that outlives a server. Each subject is a type of its own,
//! in the module of the same name, and [`Catalog`] leads to them all.

#![forbid(unsafe_code)]

mod agreements;
mod attempts;
mod audit;
mod backups;
mod catalog;
mod checkpoints;
mod contexts;
mod database;
mod disturbances;
mod ends;
mod error;
mod events;
mod holds;
mod last_states;
mod locks;
mod logins;
mod metadata;
mod nodes;
mod owners;
mod page;
mod quotas;
mod replies;
mod results;
mod runs;
mod sandboxes;
mod secrets;
mod snapshots;
mod teams;
mod templates;
#[cfg(test)]
mod tests;
mod uploads;
mod volumes;

pub use aenv_types::storage::Level;
pub use agreements::Agreements;
pub use attempts::{Attempt, Attempts};
pub use audit::{Audit, AuditFilter};
pub use backups::Backups;
pub use catalog::{Catalog, Subjects};
pub use checkpoints::{CheckpointFilter, Checkpoints};
pub use contexts::Contexts;
pub use database::DatabaseUrl;
pub use disturbances::Disturbances;
pub use ends::{EndFilter, Ends};
pub use error::{CatalogError, OpenError, OverQuota};
pub use events::{Due, Events};
pub use holds::{Garbage, HeldBlobs, Holder, Holds};
pub use last_states::LastStates;
pub use locks::Locks;
pub use logins::Logins;
pub use nodes::{Enrolment, Nodes, Renewal};
pub use owners::Owners;
pub use page::{Cursor, Order, Page, PageRequest};
pub use quotas::Quotas;
pub use replies::Replies;
pub use results::{Results, Tier};
pub use runs::{RunLease, Runs};
pub use sandboxes::{Admission, FinalRecords, SandboxFilter, Sandboxes};
pub use secrets::{Secret, Secrets};
pub use snapshots::{Snapshot, Snapshots};
pub use teams::{Roster, TeamRecord, Teams};
pub use templates::{Build, BuildFilter, NewBuild, Owner, Published, TemplateKind, Templates};
pub use uploads::Uploads;
pub use volumes::{Volume, VolumeRemoval, Volumes};
