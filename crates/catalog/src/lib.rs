//! The SQL record of sandboxes, templates and snapshots. With the store, it is the only truth.
#![forbid(unsafe_code)]

pub mod builds;
mod database;
mod expiries;
mod holds;
mod merges;
mod needs;
mod page;
mod results;
mod sandboxes;
mod secrets;
mod snapshots;
pub mod templates;
#[cfg(test)]
mod tests;
mod uploads;
mod volumes;

pub use aenv_types::storage::Level;
pub use database::{Catalog, CatalogError, OpenError};
pub use holds::{Garbage, Holder};
pub use merges::Tier;
pub use page::{Cursor, Order, Page, PageRequest};
pub use sandboxes::{Admission, SandboxFilter};
pub use secrets::Secret;
pub use snapshots::Snapshot;
pub use templates::{Build, BuildFilter, NewBuild, Published, TemplateKind};
pub use volumes::{Volume, VolumeRemoval};
